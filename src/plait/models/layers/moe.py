"""A mixture of experts. EP ranks divide the experts, and TP ranks the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from plait.kernels.combining import COMBINE
from plait.kernels.grouped import GROUPED_LINEAR, Groups
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import CopiedLinear, ExpertLinear, ExpertMatrices
from plait.models.layers.mlp import Mlp, MlpSpec
from plait.models.layers.recompute import forgetting
from plait.models.layers.router import Router, RouterSpec
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.experts import WAVES, Dispatch
from plait.parallel.sharding import Split
from plait.parallel.subsets import spread, take


@dataclass(frozen=True)
class MoeSpec:
    router: RouterSpec
    expert: MlpSpec
    shared: MlpSpec | None = None  # sees every token
    shared_is_gated: bool = False

    def build(self, context: BuildContext, layer: int) -> Sublayer:
        return Moe(self, context, layer)

    def flops(self, hidden_size: int, length: int) -> float:
        routing = 2 * length * hidden_size * self.router.experts
        shared = self.shared.flops(hidden_size, length) if self.shared else 0
        return routing + shared + self.router.top_k * self.expert.flops(hidden_size, length)

    def kept(self, hidden_size: int) -> Kept:
        routed, top_k = self.expert.kept(hidden_size), self.router.top_k
        shared = self.shared.kept(hidden_size) if self.shared else Kept(0, 0)
        always = top_k * routed.always + shared.always + 2 * self.router.experts
        return Kept(
            always + hidden_size * self.shared_is_gated,
            top_k * (hidden_size + routed.for_output) + shared.for_output,
            is_cheap=True,
            passing=top_k * (routed.passing + 3 * hidden_size),
        )

    def objection_to_tp(self, tp: int) -> str | None:
        return self.shared.objection_to_tp(tp) if self.shared else None

    def shrunk(self) -> "MoeSpec":
        expert = replace(self.expert, width=min(self.expert.width, 16))
        return replace(self, expert=expert, shared=self.shared and self.shared.shrunk())


class Experts(nn.Module):
    """This rank's experts. They have their own data-parallel ranks, and so their own FSDP unit."""

    def __init__(self, spec: MoeSpec, context: BuildContext) -> None:
        super().__init__()
        self.recompute = context.options.recompute_activations
        count, rank = spec.router.experts // context.ep.size, context.ep.rank
        mine = Split(spec.router.experts, rank * count, (rank + 1) * count)
        hidden, width = context.hidden_size, spec.expert.width
        self.gate = ExpertLinear(mine, width, hidden, context.init_std)
        self.up = ExpertLinear(mine, width, hidden, context.init_std)
        self.down = ExpertLinear(mine, hidden, width, context.output_init_std)
        self._activate = spec.expert.activation_for(context, width, is_expert=True)
        kernel: Callable[..., Tensor] = context.kernels.choose(GROUPED_LINEAR, width, hidden)
        self._linear = partial(kernel, matmuls=context.matmuls)

    @property
    def has_dropout(self) -> bool:
        return any(m.lora is not None and m.lora.drops for m in (self.gate, self.up, self.down))

    @property
    def forgets_rows(self) -> bool:
        """Whether the backward pass needs the received rows, and gets them by a second dispatch."""
        learns = any(p.requires_grad for m in (self.gate, self.up) for p in m.parameters())
        return self.recompute and learns and torch.is_grad_enabled() and not self.has_dropout

    def forward(
        self, ticket: Tensor, weights: Tensor, dispatch: Dispatch, stream: Stream
    ) -> Tensor:
        """Run each wave as its rows arrive, and return the tickets for the outputs."""
        waves, tickets, forgets_rows = dispatch.waves, [], self.forgets_rows
        counts = [len(wave.counts) for wave in waves]
        matrices = (matrix.in_waves(counts, stream) for matrix in (self.gate, self.up, self.down))
        by_wave = weights.split([wave.rows for wave in waves])
        for wave, scales, gate, up, down in zip(waves, by_wave, *matrices, strict=True):
            rows, groups = dispatch.receive(ticket, wave), Groups(wave.counts, wave.sizes)
            with forgetting(forgets_rows, (rows, partial(dispatch.receive_again, wave))):
                gate_and_up = self._project(rows, [gate, up], groups, stream)
            # Weighted before the last matmul, whose output then need not be kept.
            activate = partial(self._activate, gate_and_up, None, scales)
            activated = activate()
            with forgetting(self.recompute, (activated, activate)):
                outputs = self._project(activated, [down], groups, stream)
            tickets.append(dispatch.send_back(outputs, wave))
        return torch.cat(tickets)

    def _project(
        self, rows: Tensor, matrices: Sequence[ExpertMatrices], groups: Groups, stream: Stream
    ) -> Tensor:
        """Return the matrices' outputs side by side."""

        def update(matrix: ExpertMatrices) -> Tensor:
            if (lora := matrix.lora) is None:
                return rows.new_zeros(len(rows), matrix.weight.shape[1])
            a, b = matrix.factors
            thin = self._linear(lora.dropout(rows, stream), [a], groups)
            return self._linear(thin * lora.scale, [b], groups)

        output = self._linear(rows, [matrix.weight for matrix in matrices], groups)
        if all(matrix.lora is None for matrix in matrices):
            return output
        return output + torch.cat([update(matrix) for matrix in matrices], dim=1)


class Moe(Sublayer):
    enters_at_once = False

    def __init__(self, spec: MoeSpec, context: BuildContext, layer: int) -> None:
        super().__init__(context)
        self.spec = spec
        self.router = Router(spec.router, context, layer)
        self.experts = Experts(spec, context)
        self._combine = context.kernels.choose(COMBINE, spec.router.top_k, context.hidden_size)
        if spec.shared is not None:
            self.shared = Mlp(spec.shared, context)
        if spec.shared_is_gated:
            is_partial = context.tp.sequence_parallel
            self.shared_gate = CopiedLinear(context, context.hidden_size, 1, partial=is_partial)

    def enter(self, x: Tensor, stream: Stream) -> Tensor:
        return x  # the balance losses count every token

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        tp = self.context.tp
        mine = tp.take_share(x)
        choices, weights = self.router(mine, stream)
        subset = stream.subset if tp.group.size == 1 else None  # it spans the TP ranks' shares
        routed = (take(x, subset) for x in (mine, choices, weights))
        waves = 1 if self.experts.has_dropout else WAVES  # Each wave would draw the same mask.
        dispatch = Dispatch(self.spec.router.experts, self.context.ep, self._combine, waves)
        ticket, weights = dispatch.send(*routed, resends=self.experts.forgets_rows)
        shared = None if self.spec.shared is None else self._shared(x, stream)  # while rows travel
        output = dispatch.combine(self.experts(ticket, weights, dispatch, stream))
        output = tp.join_shares(spread(output, subset))
        return output if shared is None else output + shared

    def _shared(self, x: Tensor, stream: Stream) -> Tensor:
        output = self.shared(self.shared.enter(x, stream), stream)
        if self.spec.shared_is_gated:
            return output * self.shared_gate(x, stream).sigmoid()
        return output
