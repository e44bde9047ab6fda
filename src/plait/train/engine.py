"""The engine: forward and backward passes over a step's samples, the same on every layout."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from plait.batch import Microbatch, Sample, Stat, Stats, add_stats
from plait.config.steps import BatchSettings
from plait.kernels.matmul import Postponed
from plait.kernels.seeding import derive_seed
from plait.models.blueprint import EMBEDDING, Blueprint
from plait.models.decoder import TrainingOptions
from plait.objectives.objective import Objective, Output
from plait.optim.optimizer import Optimizer, Update
from plait.parallel import gradients
from plait.parallel.balance import MicrobatchLimits, divide
from plait.parallel.collate import collate
from plait.parallel.mesh import Mesh
from plait.parallel.store import ParameterStore, Shard
from plait.train.placement import Placement

_DEFAULT_MICROBATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


class Engine:
    """Every rank calls each method together, with the same arguments, and gets the same result."""

    def __init__(
        self,
        blueprint: Blueprint,
        placement: Placement,
        mesh: Mesh,
        dtype: torch.dtype,
        batches: BatchSettings,
        training: TrainingOptions | None = None,
    ) -> None:
        """Without `training`, every weight is frozen. Weights come from `store.load`."""
        self.blueprint, self.mesh, self.dtype = blueprint, mesh, dtype
        self.optimizer: Optimizer | None = None
        self._seed, self._limits = batches.seed, _limits(batches, mesh)
        self._cost = cache(blueprint.spec.flops)
        self._gradients_are_complete = False

        stages = placement.stages[mesh.pp.rank :: mesh.pp.size]
        options = training or TrainingOptions()
        self.decoders = [blueprint.build(stage, mesh, options) for stage in stages]
        if training is None:
            for decoder in self.decoders:
                decoder.requires_grad_(False)
        self._tied = frozenset([EMBEDDING] if blueprint.spec.tied and mesh.pp.size > 1 else [])
        self.store = ParameterStore(
            self.decoders,
            lambda decoder: decoder.layers.values(),
            mesh,
            dtype,
            placement.strategy,
            borrowed=self._tied if mesh.pp.rank > 0 else frozenset(),
        )
        self._pipeline = None
        if mesh.pp.size > 1:
            from plait.parallel.pipeline import Pipeline  # slow to import

            self._pipeline = Pipeline(stages, mesh, blueprint.spec.hidden_size, dtype)

    @torch.no_grad()
    def forward(self, samples: Sequence[Sample], objective: Objective) -> Stats:
        """The objective's metrics over all the samples, without dropout or gradients."""
        return self._run(samples, objective, scale=1.0, backward=False)

    def forward_backward(self, samples: Sequence[Sample], objective: Objective) -> Stats:
        """Add the gradient of the objective's mean over all the samples."""
        if self._gradients_are_complete:
            raise RuntimeError("the gradients have been read: call optim_step before adding more")
        count = objective.count([example for sample in samples for example in sample])
        return self._run(samples, objective, self._loss_scale / max(count, 1), backward=True)

    def optim_step(self) -> Update:
        assert self.optimizer is not None
        self._complete_gradients()
        norm = gradients.global_norm(self.store.trained, self.mesh.everyone, self.mesh.device)
        update = self.optimizer.step(norm.item())
        self.store.publish()
        self.store.clear_gradients()
        self._gradients_are_complete = False
        return update

    def changing_state(self) -> list[tuple[str, Shard, Tensor]]:
        """This rank's piece of every tensor that training changes, by its name in a checkpoint."""
        assert self.optimizer is not None
        state = [(shard.name, shard, shard.value) for shard in self.store.trained]
        return state + [(f"{kind}/{s.name}", s, t) for kind, s, t in self.optimizer.moments()]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 weights, one at a time, under transformers' and PEFT's names."""
        return self._whole_tensors(gradient=False)

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Likewise the trained weights' raw gradients, before clipping."""
        self._complete_gradients()
        for name, gradient in self._whole_tensors(gradient=True):
            yield name, gradient / self._loss_scale

    @property
    def _loss_scale(self) -> float:
        return self.optimizer.counters.loss_scale if self.optimizer else 1.0

    def _run(
        self, samples: Sequence[Sample], objective: Objective, scale: float, backward: bool
    ) -> Stats:
        microbatches = self._microbatches(samples)
        stats = objective.empty_stats(self.mesh.device)

        def finish(batch: Microbatch, output: Output) -> Tensor:
            loss, new_stats = objective(output, batch, scale)
            if self.mesh.tp.rank == 0:  # the other TP ranks saw the same tokens
                stats.update(add_stats(stats, new_stats))
            return loss

        def run_stage(
            place: int, index: int, payload: Tensor | None, postponed: Postponed | None
        ) -> Tensor:
            batch = microbatches[index]
            output: Tensor = self.decoders[place](payload, batch, partial(finish, batch), postponed)
            if output.requires_grad:
                is_last, postponing = index == len(microbatches) - 1, postponed is not None
                output.register_hook(
                    lambda _: self.store.before_backward(
                        place, is_last=is_last, postponing=postponing
                    )
                )
            return output

        for decoder in self.decoders:
            decoder.train(backward)
        if self._pipeline is None:
            for index in range(len(microbatches)):
                loss = run_stage(0, index, None, None)
                if backward:
                    loss.backward()
        else:
            tokens = [sum(batch.lengths) // self.mesh.layout.token_shards for batch in microbatches]
            self._pipeline.run(run_stage, tokens, backward=backward)
            if backward and self.mesh.layout.zero_bubble:
                self.store.finish_postponed()
        self.store.release()
        return self._sum_over_ranks(stats)

    def _microbatches(self, samples: Sequence[Sample]) -> list[Microbatch]:
        mesh = self.mesh
        step = self.optimizer.counters.steps if self.optimizer else 0
        mine = divide(samples, mesh.layout, self._limits, self._cost)[mesh.dp_rank]
        return [
            collate(
                examples, mesh, derive_seed(self._seed, step, mesh.dp_rank, mesh.cp.rank, index)
            )
            for index, examples in enumerate(mine)
        ]

    def _sum_over_ranks(self, stats: Stats) -> Stats:
        return {
            name: Stat(*self.mesh.everyone.sum_(torch.stack([stat.total, stat.weight])))
            for name, stat in stats.items()
        }

    def _complete_gradients(self) -> None:
        if not self._gradients_are_complete:
            gradients.sum_tensor_parallel_copies(self.store.trained, self.mesh.tp)
            gradients.sum_tied_copies(self.store.trained, self._tied, self.mesh.pipeline_ends)
            self._gradients_are_complete = True

    def _whole_tensors(self, gradient: bool) -> Iterator[tuple[str, Tensor]]:
        blueprint = self.blueprint

        def fetch(part: str) -> Tensor:
            return self.store.whole(part, blueprint.shapes[part], gradient=gradient)

        for link in blueprint.distinct_tensors:
            if not gradient or link.parts[0] in blueprint.trained:
                yield link.name, link.join(fetch)


def _limits(settings: BatchSettings, mesh: Mesh) -> MicrobatchLimits:
    tokens = settings.micro_batch_tokens
    if tokens is None and settings.micro_batch_size is None:
        tokens = _DEFAULT_MICROBATCH_TOKENS[mesh.device.type]
    return MicrobatchLimits(settings.micro_batch_size, tokens and tokens * mesh.cp.size)
