"""LoRA: the adapter itself, and its tensors' names in PEFT."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plait.models.layers.context import Stream
from plait.models.layers.dropout import Dropout
from plait.models.layers.linear import CopiedLinear, Linear
from plait.models.names import Link
from plait.parallel.sharding import Init, declare


@dataclass(frozen=True)
class LoraPlan:
    rank: int
    alpha: float
    rslora: bool
    dropout: float
    targets: tuple[Link, ...]  # modules that get an adapter
    saved: tuple[Link, ...]  # modules that are trained in full

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(target.name for target in self.targets)

    def factors(self, target: Link) -> tuple[Link, Link]:
        """A and B of a target, as PEFT stores them."""
        a = (f"{target.modules[0]}.lora.a",)
        b = tuple(f"{module}.lora.b" for module in target.modules)
        if not target.is_experts:
            return Link(f"{target.name}.lora_A.weight", a), Link(f"{target.name}.lora_B.weight", b)
        # PEFT wraps the experts' module once for each of its tensors, the last one outermost.
        owner, _, tensor = target.name.rpartition(".")
        if tensor == "gate_up_proj" and f"{owner}.down_proj" in self._names:
            owner += ".base_layer"
        return (
            Link(f"{owner}.lora_A.weight", a, "experts in rows"),
            Link(f"{owner}.lora_B.weight", b, "experts in columns"),
        )


class Lora(nn.Module):
    """Each factor is split where the weight is, and copied where it is not."""

    a: nn.Parameter
    b: nn.Parameter

    def __init__(
        self, base: Linear, plan: LoraPlan, dropout: Dropout, first: "Lora | None"
    ) -> None:
        """Parts of one of transformers' matrices share the A of the `first` part."""
        super().__init__()
        self.scale, self.dropout = plan.scale, dropout
        self._holder_of_a = (first or self,)  # in a tuple, so that it is not a child module
        *experts, outputs, inputs = base.spec.axes
        if first is None:
            init = Init(bound=base.spec.shape[-1] ** -0.5)
            declare(self, "a", replace(base.spec, axes=(*experts, plan.rank, inputs), init=init))
        declare(self, "b", replace(base.spec, axes=(*experts, outputs, plan.rank), init=Init()))

    @property
    def shared_a(self) -> Tensor:
        return self._holder_of_a[0].a

    @property
    def drops(self) -> bool:
        """Then its input is not the matrix's own, and it cannot join that matrix's product."""
        return self.training and self.dropout.rate > 0

    def forward(self, x: Tensor, output: Tensor, stream: Stream) -> Tensor:
        thin = F.linear(self.dropout(x, stream), self.shared_a)
        return torch.addmm(output, thin, self.b.t(), alpha=self.scale)


def add_adapters(model: nn.Module, plan: LoraPlan, tp_rank: int) -> None:
    """Freeze a stage, but for the adapters and the saved modules."""
    modules = dict(model.named_modules())
    model.requires_grad_(False)
    for name in (name for link in plan.saved for name in link.modules if name in modules):
        modules[name].requires_grad_(True)
    for target in plan.targets:
        first = None
        for base in (modules[name] for name in target.modules if name in modules):
            # TP ranks that compute the same output must draw the same mask.
            place = (target.name, 0 if isinstance(base, CopiedLinear) else tp_rank)
            base.lora = Lora(base, plan, Dropout(plan.dropout, *place), first)
            first = first or base.lora
