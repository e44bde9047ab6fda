"""Takes this rank's micro-batches through its stages, with or without a pipeline."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Sample
from plait.config.steps import BatchSettings
from plait.kernels.projection import Postponed
from plait.kernels.seeding import derive_seed
from plait.models.decoder import Decoder
from plait.models.layers.context import Pass, Step
from plait.objectives.objective import Output
from plait.parallel.balance import MicrobatchLimits, divide
from plait.parallel.collate import collate
from plait.parallel.mesh import Mesh
from plait.parallel.store import ParameterStore
from plait.parallel.subsets import with_subsets

_DEFAULT_MICROBATCH_TOKENS = {"cpu": 512, "cuda": 4096}


def microbatch_limits(settings: BatchSettings, device: str, cp: int) -> MicrobatchLimits:
    tokens = settings.micro_batch_tokens
    if tokens is None and settings.micro_batch_size is None:
        tokens = _DEFAULT_MICROBATCH_TOKENS[device]
    return MicrobatchLimits(settings.micro_batch_size, tokens and tokens * cp)


@dataclass(frozen=True)
class Share:
    """This rank's part of a step."""

    examples: list[list[Example]]
    microbatches: list[Microbatch]
    microbatches_in_all: int  # that are not empty, over all DP ranks

    def left_out(self) -> list[int]:
        """Tokens that every layer's products leave out, and that the last MLP's do."""
        counts = [0, 0]
        for batch in self.microbatches:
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
        self._worker = ThreadPoolExecutor(1, "plait-prefetch")
        self._coming: deque[tuple[Sequence[Sample], int, Future[Share]]] = deque(maxlen=3)
        self._pipeline = None
        if mesh.pp.size > 1:
            from plait.parallel.pipeline import Pipeline  # slow to import

            stages = [decoder.stage for decoder in decoders]
            self._pipeline = Pipeline(stages, mesh, self._spec.payload_width, dtype)

    def prefetch(self, samples: Sequence[Sample], step: int) -> None:
        """Decode, collate and copy these samples in the background, for a later `share`."""

        def work() -> Share:
            device = self._mesh.device  # a new thread would pin its memory through GPU 0
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                return self._share(samples, step)

        self._coming.append((samples, step, self._worker.submit(work)))

    def share(self, samples: Sequence[Sample], step: int) -> Share:
        for place, (expected, expected_step, future) in enumerate(self._coming):
            if expected is samples and expected_step == step:
                del self._coming[place]
                return future.result()
        return self._share(samples, step)

    def _share(self, samples: Sequence[Sample], step: int) -> Share:
        mesh = self._mesh
        plan = divide(samples, mesh.layout, self._limits, self._cost)
        seed = partial(derive_seed, self._seed, step, mesh.dp_rank, mesh.cp.rank)
        microbatches = [
            self._collate(examples, seed(index))
            for index, examples in enumerate(plan[mesh.dp_rank])
        ]
        in_all = sum(bool(examples) for rank in plan for examples in rank)
        return Share(plan[mesh.dp_rank], microbatches, in_all)

    def _collate(self, examples: Sequence[Example], dropout_seed: int) -> Microbatch:
        batch = collate(examples, self._mesh, self._spec.mtp_depth, dropout_seed)
        # Dropout, and frequencies that follow a document's length, make equal prefixes differ.
        limit = self._spec.rotary.fixed_up_to if self._spec.rotary else None
        differ = self._has_dropout or (limit is not None and max(batch.lengths) > limit)
        return with_subsets(batch, self._mesh, shares_prefixes=not differ)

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
