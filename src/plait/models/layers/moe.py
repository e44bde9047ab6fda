"""A mixture of experts. EP ranks divide the experts, and TP ranks the tokens."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn

from plait.kernels.grouped import Groups
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import CopiedLinear, ExpertLinear
from plait.models.layers.mlp import Mlp, MlpSpec
from plait.models.layers.recompute import forgettable
from plait.models.layers.router import Router, RouterSpec
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.experts import through_experts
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
        always = top_k * (routed.always + hidden_size) + shared.always + self.router.experts
        return Kept(
            always + hidden_size * self.shared_is_gated,
            top_k * routed.for_output + shared.for_output,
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
        self._activate = partial(spec.expert.activate, context.options.compiles)
        count, rank = spec.router.experts // context.ep.size, context.ep.rank
        mine = Split(spec.router.experts, rank * count, (rank + 1) * count)
        hidden, width = context.hidden_size, spec.expert.width
        self.gate = ExpertLinear(mine, width, hidden, context.init_std)
        self.up = ExpertLinear(mine, width, hidden, context.init_std)
        self.down = ExpertLinear(mine, hidden, width, context.output_init_std)

    def forward(self, rows: Tensor, weights: Tensor, counts: Tensor, stream: Stream) -> Tensor:
        groups = Groups(counts)
        gate, up = self.gate(rows, groups, stream), self.up(rows, groups, stream)
        # Weighted before the last product, whose output then need not be kept.
        with forgettable(self.recompute, self._activate, gate, up, weights) as activated:
            return self.down(activated, groups, stream)


class Moe(Sublayer):
    enters_at_once = False

    def __init__(self, spec: MoeSpec, context: BuildContext, layer: int) -> None:
        super().__init__(context)
        self.spec = spec
        self.router = Router(spec.router, context, layer)
        self.experts = Experts(spec, context)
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

        def run(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
            return self.experts(rows, weights, counts, stream)

        subset = stream.subset if tp.group.size == 1 else None  # it spans the TP ranks' shares
        rows, choices, weights = (take(x, subset) for x in (mine, choices, weights))
        experts = self.spec.router.experts
        output = through_experts(run, rows, choices, weights, experts, self.context.ep)
        output = tp.join_shares(spread(output, subset))
        if self.spec.shared is None:
            return output
        shared = self.shared(self.shared.enter(x, stream), stream)
        if self.spec.shared_is_gated:
            shared = shared * self.shared_gate(x, stream).sigmoid()
        return output + shared
