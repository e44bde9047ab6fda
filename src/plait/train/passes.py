"""Takes this rank's micro-batches through its stages, with or without a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Sample
from plait.config.steps import BatchSettings
from plait.kernels.projection import Postponed
from plait.kernels.seeding import derive_seed
from plait.models.decoder import Decoder
from plait.models.layers.context import Pass, Step
from plait.objectives.objective import Objective, Output
from plait.parallel.balance import MicrobatchLimits, divide
from plait.parallel.collate import collate
from plait.parallel.mesh import Mesh
from plait.parallel.store import ParameterStore
from plait.parallel.subsets import with_subsets
from plait.parallel.transfer import to_device

DEFAULT_MICROBATCH_TOKENS = {"cpu": 512, "cuda": 4096}


def microbatch_limits(settings: BatchSettings, device: str, cp: int) -> MicrobatchLimits:
    tokens = settings.micro_batch_tokens
    if tokens is None and settings.micro_batch_size is None:
        tokens = DEFAULT_MICROBATCH_TOKENS[device]
    return MicrobatchLimits(settings.micro_batch_size, tokens and tokens * cp)


@dataclass(frozen=True)
class Share:
    """This rank's part of a step, on its device, and what it must know of the whole step."""

    examples: list[Example]  # of the whole step
    microbatches: list[Microbatch]
    microbatches_in_all: int  # that are not empty, over all DP ranks
    tokens: tuple[int, ...]  # of the whole step, for the model and each MTP depth
    counts: Sequence[float]  # the objective's
    # This rank's tokens that every layer's products leave out, and that the last MLP's do.
    left_out: Tensor
    reference: "Share | None" = None  # for a reference that is a second model

    def fullest(self) -> "Share":
        """The same step with only the micro-batch that has the most tokens."""
        fullest = max(self.microbatches, key=lambda batch: sum(batch.lengths))
        reference = self.reference and self.reference.fullest()
        return replace(self, microbatches=[fullest], reference=reference)

    def changed(self, change: Callable[[Microbatch], Microbatch]) -> "Share":
        return replace(self, microbatches=[change(batch) for batch in self.microbatches])


def _left_out(microbatches: Sequence[Microbatch]) -> list[int]:
    counts = [0, 0]
    for batch in microbatches:
        for place, subset in enumerate((batch.distinct, batch.read)):
            counts[place] += len(subset.rows) - len(subset.kept) if subset else 0
    return counts


class Passes:
    def __init__(
        self,
        decoders: Sequence[Decoder],
        store: ParameterStore,
        mesh: Mesh,
        dtype: torch.dtype,
        settings: BatchSettings,
        has_dropout: bool,
    ) -> None:
        self._decoders, self._store, self._mesh, self._seed = decoders, store, mesh, settings.seed
        self._spec, self._has_dropout = decoders[0].spec, has_dropout
        self._cost = cache(self._spec.flops)
        self._limits = microbatch_limits(settings, mesh.device.type, mesh.cp.size)
        self._pipeline = None
        if mesh.pp.size > 1:
            from plait.parallel.pipeline import Pipeline  # slow to import

            stages = [decoder.stage for decoder in decoders]
            self._pipeline = Pipeline(stages, mesh, self._spec.payload_width, dtype)

    def share(self, samples: Sequence[Sample], objective: Objective | None) -> Share:
        """Divide, decode, collate and copy. Any thread may do this, at any time before the step."""
        mesh, examples = self._mesh, [example for sample in samples for example in sample]
        plan = divide(samples, mesh.layout, self._limits, self._cost)
        microbatches = [self._collate(examples, group, objective) for group in plan[mesh.dp_rank]]
        lengths = np.array([len(example.tokens) for example in examples], np.int64)
        depths = range(self._spec.mtp_depth + 1)
        return Share(
            examples,
            microbatches,
            microbatches_in_all=sum(bool(group) for groups in plan for group in groups),
            tokens=tuple(int((lengths - depth).clip(0).sum()) for depth in depths),
            counts=objective.counts(examples) if objective else (),
            left_out=to_device(_left_out(microbatches), mesh.device, torch.float64),
        )

    def _collate(
        self, of_step: Sequence[Example], numbers: list[int], objective: Objective | None
    ) -> Microbatch:
        examples, device = [of_step[number] for number in numbers], self._mesh.device
        labels = objective.labels(examples) if objective else {}
        batch = replace(
            collate(examples, self._mesh, self._spec.mtp_depth),
            numbers=to_device(numbers, device),
            labels={name: to_device(values, device, None) for name, values in labels.items()},
        )
        if batch.media is not None:
            batch = replace(batch, media=self._decoders[0].vision.with_arguments(batch.media))
        # Dropout, and frequencies that follow a document's length, make equal prefixes differ.
        limit = self._spec.rotary.fixed_up_to if self._spec.rotary else None
        differ = self._has_dropout or (limit is not None and max(batch.lengths) > limit)
        return with_subsets(batch, self._mesh, shares_prefixes=not differ)

    def seeded(self, share: Share, step: int) -> Share:
        """Give each micro-batch, and each of its MTP depths, its dropout seed for this step."""
        microbatches = []
        for index, batch in enumerate(share.microbatches):
            seed = derive_seed(self._seed, step, self._mesh.dp_rank, self._mesh.cp.rank, index)
            ahead = (replace(a, dropout_seed=seed + d) for d, a in enumerate(batch.ahead, 1))
            microbatches.append(replace(batch, dropout_seed=seed, ahead=tuple(ahead)))
        return replace(share, microbatches=microbatches)

    def run(
        self,
        share: Share,
        finish: Callable[[Microbatch, Output], Tensor],
        collect: Callable[[int, Pass], None],
        step: Step | None,
        uses_adapter: bool = True,
    ) -> None:
        """In training mode if there is a `step`, and with backward passes if autograd is on.

        `collect` is given each micro-batch's findings, from each of this rank's stages.
        """
        microbatches, backward = share.microbatches, torch.is_grad_enabled()

        def run_stage(
            place: int, index: int, payload: Tensor | None, postponed: Postponed | None
        ) -> Tensor:
            batch, run = microbatches[index], Pass(step, postponed, uses_adapter=uses_adapter)
            output: Tensor = self._decoders[place](payload, batch, partial(finish, batch), run)
            collect(index, run)
            if output.requires_grad:
                prepare = partial(
                    self._store.before_backward, place, postponing=postponed is not None
                )
                output.register_hook(lambda _: prepare(is_last=index == len(microbatches) - 1))
            return output

        for decoder in self._decoders:
            decoder.train(step is not None)
        if self._pipeline is None:
            for index in range(len(microbatches)):
                loss = run_stage(0, index, None, None)
                if backward:
                    loss.backward()
        else:
            shards = self._mesh.layout.token_shards
            tokens = [sum(batch.lengths) // shards for batch in microbatches]
            self._pipeline.run(run_stage, tokens, backward=backward)
            if backward and self._mesh.layout.zero_bubble:
                self._store.finish_postponed()
        self._store.release()
