"""The engine: forward and backward passes over a step's samples, the same on every layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Sample, Stat, Stats, add_stats
from plait.config.steps import BatchSettings
from plait.kernels.table import KernelTable
from plait.models.blueprint import EMBEDDING, Blueprint
from plait.models.layers.context import Pass, Step, TrainingOptions
from plait.models.layers.router import GLOBAL_BALANCE
from plait.objectives.objective import Objective, Output
from plait.optim.optimizer import Optimizer, Update
from plait.parallel import gradients
from plait.parallel.mesh import Mesh
from plait.parallel.store import ParameterStore, Shard
from plait.train import gathering, routing
from plait.train.passes import Passes, Share
from plait.train.placement import Placement


class Engine:
    """Every rank calls each method together, with the same arguments, and gets the same result."""

    def __init__(
        self,
        blueprint: Blueprint,
        placement: Placement,
        mesh: Mesh,
        dtype: torch.dtype,
        batches: BatchSettings,
        kernels: KernelTable,
        training: TrainingOptions | None = None,
    ) -> None:
        """Without `training`, every weight is frozen. Weights come from `store.load`."""
        self.blueprint, self.mesh, self.dtype, self.kernels = blueprint, mesh, dtype, kernels
        self.optimizer: Optimizer | None = None
        # Without one, the reference is the model less its adapter.
        self.reference: Engine | None = None
        self._options = training or TrainingOptions()
        self._has_gradients = self._gradients_are_complete = False
        self._routed: Tensor | None = None  # [layers, experts] since the last update
        self._left_out = [0, 0]  # by this rank, in the last training pass

        stages = placement.stages[mesh.pp.rank :: mesh.pp.size]
        self.decoders = [blueprint.build(stage, mesh, self._options, kernels) for stage in stages]
        if training is None:
            for decoder in self.decoders:
                decoder.requires_grad_(False)
        has_copy = blueprint.spec.embeds_at_both_ends and mesh.pp.size > 1
        self._copied = frozenset([EMBEDDING] if has_copy else [])
        borrowed = self._copied if mesh.pp.rank > 0 else frozenset()
        self.store = ParameterStore(self.decoders, mesh, dtype, placement.strategy, borrowed)
        rates = (self._options.attention_dropout, self._options.hidden_dropout)
        has_dropout = any(rates) or bool(training and blueprint.lora and blueprint.lora.dropout)
        self._passes = Passes(self.decoders, self.store, mesh, dtype, batches, has_dropout)
        moves_biases = self._options.expert_bias_rate > 0
        self._biases = [
            shard
            for shard in self.store.shards
            if moves_biases and shard.spec.is_buffer and not blueprint.is_frozen(shard.name)
        ]

    @torch.no_grad()
    def forward(self, samples: Sequence[Sample], objective: Objective) -> Stats:
        """The objective's metrics over all the samples, without dropout or gradients."""
        examples = self._checked(samples)
        samples = objective.prepare(self, samples, training=False)
        scales = [1.0] * len(objective.counts(examples))
        return self._run(self._share(samples), objective, scales, step=None)

    def forward_backward(self, samples: Sequence[Sample], objective: Objective) -> Stats:
        """Add the gradient of the objective's mean over all the samples, and of layers' losses."""
        if self._gradients_are_complete:
            raise RuntimeError("the gradients have been read: call optim_step before adding more")
        examples = self._checked(samples)
        if self._options.records_routes and examples[0].routes is None:
            samples = self.record_routes(samples)
        samples = objective.prepare(self, samples, training=True)
        share = self._share(samples)
        step = self._step_of(samples, share)
        if GLOBAL_BALANCE in self._options.layer_losses:
            step = replace(step, expert_shares=self._count_choices(share, step))
        scales = [self._loss_scale / max(count, 1) for count in objective.counts(examples)]
        self._has_gradients, self._left_out = True, share.left_out()
        return self._run(share, objective, scales, step)

    def tokens_left_out(self) -> list[float]:
        """`Share.left_out` of the last `forward_backward`, over the whole step."""
        mesh = self.mesh
        counts = mesh.everyone.sum_(torch.tensor(self._left_out, device=mesh.device))
        return (counts / (mesh.tp.size * mesh.pp.size)).tolist()

    def prefetch(self, samples: Sequence[Sample], *, steps_ahead: int) -> None:
        """Start to prepare samples that a pass will be given after so many more updates."""
        self._passes.prefetch(samples, self._steps + steps_ahead)

    def optim_step(self) -> Update:
        assert self.optimizer is not None
        if not self._has_gradients:
            raise RuntimeError("there are no gradients: call forward_backward first")
        self._complete_gradients()
        norm = gradients.global_norm(self.store.trained, self.mesh.everyone, self.mesh.device)
        update = self.optimizer.step(norm.item())
        if self._routed is not None and not update.was_skipped:
            rate = self._options.expert_bias_rate
            routing.update_expert_biases(self._biases, self._routed, self.blueprint.spec, rate)
        self.store.publish()
        self._forget_step()
        return update

    def warm_up(self, samples: Sequence[Sample], objective: Objective) -> None:
        """Compile and load the kernels with a pass that leaves no trace."""
        self.forward_backward(samples[: self.mesh.layout.dp], objective)
        self._forget_step()

    def _forget_step(self) -> None:
        self.store.clear_gradients()
        self._has_gradients = self._gradients_are_complete = False
        self._routed = None

    @torch.no_grad()
    def record_routes(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with the experts that each token chooses now. Later passes replay those."""
        recorder = routing.RouteRecorder(samples, self.blueprint.spec, self.mesh)
        share = self._share(recorder.samples)

        def collect(index: int, run: Pass) -> None:
            recorder.add(share.examples[index], run.routes)

        self._passes.run(share, _no_loss, collect, step=None)
        return recorder.with_routes()

    @torch.no_grad()
    def visit(
        self,
        samples: Sequence[Sample],
        visit: Callable[[Microbatch, Output], None],
        *,
        with_dropout: bool = False,
        uses_adapter: bool = True,
    ) -> None:
        """Show `visit` each of this rank's outputs. Dropout is that of the coming step."""
        self._checked(samples)
        share = self._share(samples)

        def finish(batch: Microbatch, output: Output) -> Tensor:
            visit(batch, output)
            return _no_loss(batch, output)

        step = self._step_of(samples, share) if with_dropout else None
        self._passes.run(share, finish, lambda *_: None, step, uses_adapter)

    def per_document(
        self,
        samples: Sequence[Sample],
        read: Callable[[Output, Microbatch], Tensor],
        width: int,
        *,
        with_dropout: bool = False,
        of_reference: bool = False,
    ) -> Tensor:
        model = (self.reference or self) if of_reference else self
        uses_adapter = not (of_reference and model is self)
        if of_reference:  # it routes for itself
            samples = [tuple(replace(e, routes=None) for e in sample) for sample in samples]
        return gathering.per_document(
            model, samples, read, width, with_dropout=with_dropout, uses_adapter=uses_adapter
        )

    def changing_state(self) -> list[tuple[str, Shard, Tensor]]:
        """This rank's piece of every tensor that training changes, by its name in a checkpoint."""
        assert self.optimizer is not None
        state = [(shard.name, shard, shard.value) for shard in (*self.store.trained, *self._biases)]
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
    def _steps(self) -> int:
        return self.optimizer.counters.steps if self.optimizer else 0

    @property
    def _loss_scale(self) -> float:
        return self.optimizer.counters.loss_scale if self.optimizer else 1.0

    def _checked(self, samples: Sequence[Sample]) -> list[Example]:
        examples = [example for sample in samples for example in sample]
        routing.check_routes(examples, self.blueprint.spec)
        return examples

    def _step_of(self, samples: Sequence[Sample], share: Share) -> Step:
        lengths = [len(example) for sample in samples for example in sample]
        depths = range(self.blueprint.spec.mtp_depth + 1)
        tokens = tuple(sum(max(length - depth, 0) for length in lengths) for depth in depths)
        return Step(self._loss_scale, tokens, share.microbatches_in_all)

    def _share(self, samples: Sequence[Sample]) -> Share:
        return self._passes.share(samples, self._steps)

    def _run(
        self, share: Share, objective: Objective, scales: Sequence[float], step: Step | None
    ) -> Stats:
        spec, mesh = self.blueprint.spec, self.mesh
        stats = objective.empty_stats(mesh.device)
        if step is not None:
            stats |= {name: Stat.zeros(mesh.device) for name in self._options.layer_losses}
        counts = routing.ExpertCounts(spec, mesh) if step and spec.router else None

        def finish(batch: Microbatch, output: Output) -> Tensor:
            loss, new_stats = objective(output, batch, scales)
            if mesh.tp.rank == 0:  # the other TP ranks saw the same tokens
                stats.update(add_stats(stats, new_stats))
            return loss

        def collect(_: int, run: Pass) -> None:
            for name, stat in run.losses:
                stats[name] += stat
            if counts is not None:
                counts.add(run.expert_counts)

        self._passes.run(share, finish, collect, step)
        stats = {
            name: Stat(*mesh.everyone.sum_(torch.stack([stat.total, stat.weight])))
            for name, stat in stats.items()
        }
        if counts is None:
            return stats
        routed = counts.over_ranks(routing.ROUTED)
        self._routed = routed if self._routed is None else self._routed + routed
        return stats | routing.load_imbalance(routed)

    @torch.no_grad()
    def _count_choices(self, share: Share, step: Step) -> Tensor:
        """Known beforehand, the step's counts make the global balance loss a sum over tokens."""
        counts = routing.ExpertCounts(self.blueprint.spec, self.mesh)
        self._passes.run(share, _no_loss, lambda _, run: counts.add(run.expert_counts), step)
        return counts.over_ranks(routing.PLAIN_TOP_K).float()

    def _complete_gradients(self) -> None:
        if not self._gradients_are_complete:
            gradients.sum_tensor_parallel_copies(self.store.trained, self.mesh.tp)
            gradients.sum_tied_copies(self.store.trained, self._copied, self.mesh.pipeline_ends)
            self._gradients_are_complete = True

    def _whole_tensors(self, gradient: bool) -> Iterator[tuple[str, Tensor]]:
        blueprint = self.blueprint

        def fetch(part: str) -> Tensor:
            return self.store.whole(part, blueprint.shapes[part], gradient=gradient)

        for link in blueprint.distinct_tensors:
            if not gradient or link.parts[0] in blueprint.trained:
                yield link.name, link.join(fetch)


def _no_loss(batch: Microbatch, _: Output) -> Tensor:
    return batch.weights.new_zeros(())
