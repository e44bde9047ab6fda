"""The peak memory of a layout's fullest rank."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import torch

from plait.config import Config
from plait.kernels.cross_entropy import default_chunk_tokens
from plait.models.blueprint import EMBEDDING, HEAD, MTP
from plait.models.layers.delta_net import DeltaNetSpec
from plait.models.layers.sublayer import Kept, SublayerSpec
from plait.models.spec import LayerSpec
from plait.parallel.stages import Stage
from plait.train.allocator import LONG_MICROBATCH
from plait.train.placement import Placement
from plait.train.planning.job import Job, Kind, Units, holders_of, local_count

GIB = 2**30
# Python and its libraries; or a GPU's context, NCCL's buffers and the allocator's slack.
_RUNTIME = {"cpu": 0.35 * GIB, "cuda": 3 * GIB}
# A heap that keeps freed memory cannot reuse all of it.
_FRAGMENTATION = 1.3


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: float
    gradients: float
    optimizer: float
    activations: float
    other: float  # logits, buffers and the runtime

    @property
    def total(self) -> float:
        return sum(astuple(self))


def estimate_memory(job: Job, config: Config, placement: Placement) -> Memory:
    pp = placement.layout.pp
    ranks = (_Rank(job, config, placement, rank) for rank in range(pp))
    return max((rank.memory() for rank in ranks), key=lambda memory: memory.total)


class _Rank:
    def __init__(self, job: Job, config: Config, placement: Placement, pp_rank: int) -> None:
        self._job, self._config, self._layout = job, config, placement.layout
        self._spec, self._value = job.blueprint.spec, job.machine.value_bytes
        self._pp_rank, self._stages = pp_rank, placement.stages[pp_rank :: placement.layout.pp]
        self._strategy, self._is_on_gpu = placement.strategy, job.machine.device == "cuda"
        self._microbatches = job.microbatches(config, placement.layout)
        self._tokens = self._microbatches.tokens / placement.layout.cp

    def memory(self) -> Memory:
        state = np.zeros(3)
        stages = [self._job.units_of(stage) for stage in self._stages]
        for units in stages:
            for unit in (*units.layers, units.head, units.root):
                is_layer = unit is not units.head and unit is not units.root
                for kind, count in unit.items():
                    each = self._bytes_each(kind, is_layer=is_layer, is_root=unit is units.root)
                    state += local_count(kind, count, self._layout) * np.array(each)
        weights, gradients, optimizer = state.tolist()

        activations, head = self._activations(), max(map(self._head, self._stages, stages))
        buffers = max((self._buffers(unit) for s in stages for unit in s.layers[-1:]), default=0)
        if not self._is_on_gpu:
            activations *= _FRAGMENTATION if self._microbatches.tokens < LONG_MICROBATCH else 1
            buffers = max(buffers, *(self._buffers(units.root) for units in stages))
        elif self._layout.ranks == self._layout.pp * self._layout.tp:
            # With one micro-batch, gradients appear only as activations go.
            activations = max(activations - gradients * (self._microbatches.most == 1), 0)
        else:
            # FSDP gathers on a stream of its own, whose memory no other stream can use. It copies
            # the root's gradients last of all, into the memory that the activations have left.
            largest = max(self._shared(unit) for s in stages for unit in (s.head, s.root))
            buffers += largest * self._value
            copied = 4 * max(self._shared(units.root, only_trained=True) for units in stages)
            activations = max(activations, copied - head)
        other = buffers + head + _RUNTIME[self._job.machine.device]
        return Memory(weights, gradients, optimizer, activations, other)

    def _bytes_each(
        self, kind: Kind, *, is_layer: bool, is_root: bool
    ) -> tuple[float, float, float]:
        """For a parameter's weights, gradient and optimizer state."""
        config, value, holders = self._config, self._value, holders_of(kind, self._layout)
        shards = holders // math.gcd(self._layout.instances, holders)
        shards = 1 if self._strategy == "no_shard" else shards
        is_scattered = self._strategy == "optim_grads_params" and holders > 1
        gathered = 0 if is_scattered and not is_root else value
        frozen = gathered + value / shards * is_scattered
        reference = frozen * self._job.has_reference
        if not kind.is_trained:
            return frozen + reference, 0, 0
        is_adam = config.optimizer == "adam" or ("muon" in config.optimizer and not is_layer)
        is_away = config.optimizer_cpu_offload and self._is_on_gpu
        state = 0 if is_away and (is_adam or config.optimizer == "sgd") else 8 if is_adam else 4
        if holders == 1:
            return value + 4 * (value < 4) + reference, 4, state
        stays_whole = is_root or self._strategy in ("no_shard", "optim")
        gradient = 4 / shards
        if stays_whole and self._microbatches.most > 1:
            # On a GPU the shard is made on another stream, and cannot take the whole one's place.
            gradient = 4 + gradient * self._is_on_gpu
        elif is_root and not self._is_on_gpu:
            gradient += 4
        return gathered + 4 / shards + reference, gradient, state / shards

    def _shared(self, unit: dict[Kind, int], *, only_trained: bool = False) -> float:
        """Return how many of a unit's parameters FSDP gathers on this rank."""
        return sum(
            local_count(kind, count, self._layout)
            for kind, count in unit.items()
            if holders_of(kind, self._layout) > 1 and (kind.is_trained or not only_trained)
        )

    def _buffers(self, unit: dict[Kind, int]) -> float:
        """What FSDP holds of one unit while it gathers the next and reduces the last."""
        gathered = self._shared(unit) * (self._strategy == "optim_grads_params")
        return 6 * self._shared(unit, only_trained=True) + 2 * self._value * gathered

    def _head(self, stage: Stage, units: Units) -> float:
        """A chunk of logits, and the gradients that are made before they are added."""
        spec, trained, value = self._spec, self._job.blueprint.trained, self._value
        rows = spec.vocab_size // self._layout.tp
        matrix = rows * spec.hidden_size
        if not stage.is_last or spec.head != "tokens":
            return matrix * value * (stage.is_first and EMBEDDING in trained)
        device = torch.device(self._job.machine.device)
        is_compiled = self._is_on_gpu and self._config.compile is not False
        each = 2 * value if is_compiled else 4 + 2 * value * (value < 4)
        logits = min(self._tokens, default_chunk_tokens(rows, device)) * rows * each
        learns = (EMBEDDING if spec.tied else HEAD) in trained
        gradient = matrix * (4 * (1 + spec.mtp_depth) + value * (not self._is_on_gpu)) * learns
        gathered = self._shared(units.head) * value * (self._strategy == "optim_grads_params")
        # FSDP frees the gathered head before it copies the gradient to reduce it.
        return gradient + max(logits + gathered, 4 * self._shared(units.head, only_trained=True))

    def _activations(self) -> float:
        layout, number = self._layout, self._microbatches.number
        if layout.vpp > 1 or layout.zero_bubble:
            behind = layout.pp - 1 if layout.zero_bubble else 2 * (layout.pp - self._pp_rank - 1)
            in_flight = min(behind + (layout.vpp - 1) * layout.pp + 1, number * layout.vpp)
        else:  # with fewer micro-batches than stages, all go forward first
            in_flight = layout.pp - self._pp_rank if number >= layout.pp else number
        kept = sum(map(self._stage_numbers, self._stages)) / layout.vpp
        passing = max(map(self._passing_numbers, set(self._spec.layers)))
        # torch's pipeline has a buffer for each micro-batch's payload, and one for its gradient.
        edges = sum(2 - stage.is_first - stage.is_last for stage in self._stages)
        payloads = edges * number * self._spec.payload_width(0) * layout.cp / layout.token_shards
        return (kept * in_flight + passing + payloads) * self._tokens * self._value

    def _stage_numbers(self, stage: Stage) -> float:
        """What a token leaves in a stage."""
        config, spec = self._config, self._spec
        recomputed = 0
        if config.recompute_granularity == "full":
            is_block = config.recompute_method == "block"
            recomputed = config.recompute_num_layers if is_block else len(spec.layers)
        numbers = 0.0
        for place, index in enumerate(stage.layers):
            if index >= self._job.first_learning_layer:
                whole = self._layer_numbers(spec.layers[index], f"layers.{index}.")
                numbers += self._residual if place < recomputed else whole
        if stage.is_last:
            head = self._layer_numbers(spec.layer(len(spec.layers)), f"{MTP}0.block.")
            numbers += 3 * spec.hidden_size + spec.mtp_depth * (head + 7 * spec.hidden_size)
        return numbers

    @property
    def _residual(self) -> float:
        return self._spec.hidden_size * self._layout.cp / self._layout.token_shards

    def _kept(self, sublayer: SublayerSpec) -> Kept:
        if isinstance(sublayer, DeltaNetSpec):
            return sublayer.kept(self._spec.hidden_size, fast=self._job.machine.has_fla)
        return sublayer.kept(self._spec.hidden_size)

    def _layer_numbers(self, layer: LayerSpec, prefix: str) -> float:
        hidden, numbers = self._spec.hidden_size, 0.0
        is_selective = self._config.recompute_granularity == "selective"
        for name, sublayer in (("mixer", layer.mixer), ("mlp", layer.mlp)):
            kept, learns = self._kept(sublayer), prefix + name in self._job.learning_sublayers
            keeps_output = learns and not (is_selective and kept.is_cheap)
            numbers += self._residual + hidden * (learns and not is_selective)
            forgotten = kept.forgettable * (is_selective and self._layout.cp == 1)
            numbers += (kept.always - forgotten + kept.for_output * keeps_output) / self._layout.tp
        return numbers

    def _passing_numbers(self, layer: LayerSpec) -> float:
        """One layer's, while its backward pass runs."""
        hidden = self._spec.hidden_size
        passing = max(self._kept(layer.mixer).passing, self._kept(layer.mlp).passing)
        recomputes = self._config.recompute_granularity == "full"
        last = f"layers.{len(self._spec.layers) - 1}."
        return (
            passing / self._layout.tp + 3 * hidden + self._layer_numbers(layer, last) * recomputes
        )
