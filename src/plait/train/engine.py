"""The engine: forward and backward passes over a step's samples, the same on every layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from plait.batch import Microbatch, Sample, Stat, Stats, add_stats, tensors_of, with_tensors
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
from plait.parallel.transfer import joined, split_like
from plait.train import gathering, routing
from plait.train.passes import Passes, Share
from plait.train.placement import Placement

# A step's samples, or what `Engine.share` has made of them beforehand.
Samples = Sequence[Sample] | Share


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
        self._left_out = torch.zeros(2)  # by all ranks, in the last training pass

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

    def share(self, samples: Sequence[Sample], objective: Objective | None = None) -> Share:
        """Do all of the host's work on a step's samples, for passes with this objective.

        Unlike the other methods it calls no collective, so a background thread may call it.
        """
        routing.check_routes([e for sample in samples for e in sample], self.blueprint.spec)
        share = self._passes.share(samples, objective)
        if self.reference is None:
            return share
        return replace(share, reference=self.reference.share(routing.without_routes(samples)))

    @torch.no_grad()
    def forward(self, samples: Samples, objective: Objective) -> Stats:
        """The objective's metrics over all the samples, without dropout or gradients."""
        share = self._with_notes(self._ready(samples, objective), objective, training=False)
        return self._run(share, objective, [1.0] * len(share.counts), step=None)

    def forward_backward(self, samples: Samples, objective: Objective) -> Stats:
        """Add the gradient of the objective's mean over all the samples, and of layers' losses."""
        if self._gradients_are_complete:
            raise RuntimeError("the gradients have been read: call optim_step before adding more")
        share = self._ready(samples, objective)
        if self._options.records_routes and share.examples[0].routes is None:
            share = self._with_recorded_routes(share)
        share = self._with_notes(share, objective, training=True)
        step = self._step_of(share)
        if GLOBAL_BALANCE in self._options.layer_losses:
            step = replace(step, expert_shares=self._count_choices(share, step))
        scales = [self._loss_scale / max(count, 1) for count in share.counts]
        self._has_gradients = True
        return self._run(share, objective, scales, step)

    def tokens_left_out(self) -> list[float]:
        """`Share.left_out` of the last training pass, over the whole step.

        After `step` it is already on the host.
        """
        copies = self.mesh.tp.size * self.mesh.pp.size
        return [count / copies for count in self._left_out.tolist()]

    def step(self, samples: Samples, objective: Objective) -> tuple[Stats, Update]:
        """`forward_backward` and `optim_step`, with the metrics brought to the host.

        The host waits for the device once, for the metrics and the gradients' norm together.
        """
        stats = self.forward_backward(samples, objective)
        on_device = [self._left_out, *tensors_of(stats)]
        copy = joined(on_device).to("cpu", non_blocking=True)
        update = self.optim_step()  # It reads the norm, and the copy is ahead of that in the queue.
        self._left_out, *sums = split_like(copy, on_device)
        return with_tensors(stats, sums), update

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

    def warm_up(self, samples: Samples, objective: Objective) -> None:
        """Compile and load the kernels with a pass that leaves no trace.

        It takes a full micro-batch, because the compiler tunes a kernel for the first size it sees.
        """
        self.forward_backward(self._ready(samples, objective).fullest(), objective)
        self._forget_step()

    def _forget_step(self) -> None:
        self.store.clear_gradients()
        self._has_gradients = self._gradients_are_complete = False
        self._routed = None

    @torch.no_grad()
    def record_routes(self, samples: Sequence[Sample]) -> list[Sample]:
        """The samples with the experts that each token chooses now. Later passes replay those."""
        recorder = routing.RouteRecorder(samples, self.blueprint.spec, self.mesh)
        share = self._ready(recorder.samples)

        def collect(index: int, run: Pass) -> None:
            recorder.add(share.microbatches[index].examples, run.routes)

        self._passes.run(share, _no_loss, collect, step=None)
        return recorder.with_routes()

    @torch.no_grad()
    def visit(
        self,
        samples: Samples,
        visit: Callable[[Microbatch, Output], None],
        *,
        with_dropout: bool = False,
        uses_adapter: bool = True,
    ) -> None:
        """Show `visit` each of this rank's outputs. Dropout is that of the coming step."""
        share = self._ready(samples)

        def finish(batch: Microbatch, output: Output) -> Tensor:
            visit(batch, output)
            return _no_loss(batch, output)

        step = self._step_of(share) if with_dropout else None
        self._passes.run(share, finish, lambda *_: None, step, uses_adapter)

    def per_document(
        self,
        samples: Samples,
        read: Callable[[Output, Microbatch], Tensor],
        width: int,
        *,
        with_dropout: bool = False,
        of_reference: bool = False,
    ) -> Tensor:
        """See `objectives.objective.PerDocument`."""
        model, share = self, self._ready(samples)
        if of_reference and self.reference is not None:
            assert share.reference is not None
            model, share = self.reference, share.reference
        elif of_reference:  # It routes for itself.
            share = share.changed(lambda batch: replace(batch, routes=None))
        uses_adapter = not (of_reference and model is self)
        return gathering.per_document(
            model, share, read, width, with_dropout=with_dropout, uses_adapter=uses_adapter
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

    def _ready(self, samples: Samples, objective: Objective | None = None) -> Share:
        share = samples if isinstance(samples, Share) else self.share(samples, objective)
        return self._passes.seeded(share, self._steps)

    def _step_of(self, share: Share) -> Step:
        return Step(self._loss_scale, share.tokens, share.microbatches_in_all)

    def _with_notes(self, share: Share, objective: Objective, training: bool) -> Share:
        notes = objective.notes(partial(self.per_document, share), share.examples, training)
        if notes is None:
            return share
        return share.changed(lambda batch: replace(batch, notes=notes[batch.numbers]))

    @torch.no_grad()
    def _with_recorded_routes(self, share: Share) -> Share:
        """Each rank replays the choices that it made itself, so they never leave its device."""
        recorded: list[dict[int, Tensor]] = [{} for _ in share.microbatches]
        self._passes.run(share, _no_loss, lambda i, run: recorded[i].update(run.routes), step=None)
        microbatches = [
            routing.replaying(batch, by_layer, self.blueprint.spec, self.mesh)
            for batch, by_layer in zip(share.microbatches, recorded, strict=True)
        ]
        return replace(share, microbatches=microbatches)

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
        mine = [share.left_out, *tensors_of(stats)]
        left_out, *sums = split_like(mesh.everyone.sum_(joined(mine)), mine)
        stats = with_tensors(stats, sums)
        if step is not None:
            self._left_out = left_out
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
