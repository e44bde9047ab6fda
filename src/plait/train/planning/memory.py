"""The peak memory of a layout's fullest rank."""

import math
from dataclasses import astuple, dataclass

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
from plait.train.planning.job import Job, Kind, holders_of, local_count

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
        self._strategy = placement.strategy
        self._microbatches = job.microbatches(config, placement.layout)
        self._tokens = self._microbatches.tokens / placement.layout.cp

    def memory(self) -> Memory:
        weights = gradients = optimizer = buffers = 0.0
        roots: list[dict[Kind, int]] = []
        for stage in self._stages:
            layers, rest = self._job.units_of(stage)
            for unit, is_layer in (*((u, True) for u in layers), *((u, False) for u in rest)):
                for kind, count in unit.items():
                    count_here = local_count(kind, count, self._layout)
                    each = self._bytes_each(kind, is_layer)
                    weights += count_here * each[0]
                    gradients += count_here * each[1]
                    optimizer += count_here * each[2]
            buffers = max(buffers, *map(self._buffers, layers[-1:]), 0)
            roots += rest
        device, head = self._job.machine.device, max(map(self._head, self._stages))
        activations = self._activations()
        if device == "cpu":
            activations *= _FRAGMENTATION if self._microbatches.tokens < LONG_MICROBATCH else 1
            buffers = max([buffers, *map(self._buffers, roots)])
        elif self._layout.ranks == self._layout.pp * self._layout.tp:
            # With one micro-batch, gradients appear only as activations go.
            activations = max(activations - gradients * (self._microbatches.most == 1), 0)
        else:
            # FSDP gathers on a stream of its own, whose memory no other stream can use. It copies
            # the root's gradients last of all, into the memory that the activations have left.
            counts = [(k, local_count(k, n, self._layout)) for u in roots for k, n in u.items()]
            buffers += sum(count * self._value for _, count in counts)
            copied = sum(4 * count for kind, count in counts if kind.is_trained)
            activations = max(activations, copied - head)
        return Memory(weights, gradients, optimizer, activations, buffers + head + _RUNTIME[device])

    def _bytes_each(self, kind: Kind, is_layer: bool) -> tuple[float, float, float]:
        """For a parameter's weights, gradient and optimizer state."""
        config, value, holders = self._config, self._value, holders_of(kind, self._layout)
        shards = holders // math.gcd(self._layout.instances, holders)
        shards = 1 if self._strategy == "no_shard" else shards
        is_scattered = self._strategy == "optim_grads_params" and holders > 1
        gathered = 0 if is_scattered and is_layer else value
        frozen = gathered + value / shards * is_scattered
        reference = frozen * self._job.has_reference
        if not kind.is_trained:
            return frozen + reference, 0, 0
        is_adam = config.optimizer == "adam" or ("muon" in config.optimizer and not is_layer)
        is_away = config.optimizer_cpu_offload and self._job.machine.device == "cuda"
        state = 0 if is_away and (is_adam or config.optimizer == "sgd") else 8 if is_adam else 4
        if holders == 1:
            return value + 4 * (value < 4) + reference, 4, state
        accumulates = self._strategy in ("no_shard", "optim") and self._microbatches.most > 1
        gradient = 4 / shards + 4 * (accumulates or not is_layer)
        if accumulates and self._job.machine.device == "cpu":  # A GPU keeps the shards apart.
            gradient = 4
        return gathered + 4 / shards + reference, gradient, state / shards

    def _buffers(self, unit: dict[Kind, int]) -> float:
        """What FSDP holds of one unit while it gathers the next and reduces the last."""
        shared = {k: n for k, n in unit.items() if holders_of(k, self._layout) > 1}
        is_scattered = self._strategy == "optim_grads_params"
        return sum(
            local_count(kind, count, self._layout)
            * (6 * kind.is_trained + 2 * self._value * is_scattered)
            for kind, count in shared.items()
        )

    def _head(self, stage: Stage) -> float:
        """A chunk of logits, and the gradients that are made before they are added."""
        spec, trained = self._spec, self._job.blueprint.trained
        rows = spec.vocab_size // self._layout.tp
        matrix = rows * spec.hidden_size
        if not stage.is_last or spec.head != "tokens":
            return matrix * self._value * (stage.is_first and EMBEDDING in trained)
        chunk = min(
            self._tokens, default_chunk_tokens(rows, torch.device(self._job.machine.device))
        )
        logits = chunk * rows * (4 + 2 * self._value * (self._value < 4))
        learns = (EMBEDDING if spec.tied else HEAD) in trained
        return logits + matrix * (4 * (1 + spec.mtp_depth) + self._value) * learns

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
            numbers += (kept.always + kept.for_output * keeps_output) / self._layout.tp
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
