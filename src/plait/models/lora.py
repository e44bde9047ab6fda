"""LoRA: which modules are adapted, and the adapter itself."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plait.errors import UserError, did_you_mean
from plait.kernels.matmul import linear
from plait.models.layers.context import Stream
from plait.models.layers.dropout import Dropout
from plait.models.layers.linear import Linear
from plait.models.names import Link
from plait.parallel.sharding import Init, ParameterSpec, Split, declare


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


def factor_links(target: Link) -> tuple[Link, Link]:
    """A and B of a target, under PEFT's names."""
    return (
        Link(f"{target.name}.lora_A.weight", (f"{target.parts[0]}.lora.a",)),
        Link(f"{target.name}.lora_B.weight", tuple(f"{part}.lora.b" for part in target.parts)),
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
        outputs, inputs = base.axes
        if first is None:
            fan_in = inputs.length if isinstance(inputs, Split) else inputs
            declare(self, "a", ParameterSpec((plan.rank, inputs), Init(bound=fan_in**-0.5), True))
        declare(self, "b", ParameterSpec((outputs, plan.rank), Init(), True))

    def forward(self, x: Tensor, output: Tensor, stream: Stream) -> Tensor:
        narrow = linear(self.dropout(x, stream), self._holder_of_a[0].a)
        return torch.addmm(output, narrow, self.b.t(), alpha=self.scale)


def add_adapters(model: nn.Module, plan: LoraPlan, tp_rank: int) -> None:
    """Freeze a stage, but for the adapters and the saved modules."""
    modules = dict(model.named_modules())
    model.requires_grad_(False)
    for part in (part for link in plan.saved for part in link.parts if part in modules):
        modules[part].requires_grad_(True)
    for target in plan.targets:
        first = None
        for part in filter(modules.__contains__, target.parts):
            base = modules[part]
            base.lora = Lora(base, plan, Dropout(plan.dropout, target.name, tp_rank), first)
            first = first or base.lora


def match_targets(linears: Sequence[Link], names: Sequence[str], regex: str | None) -> list[Link]:
    """Choose as PEFT does, but refuse a name that matches nothing."""
    if regex is not None:
        if matched := [link for link in linears if re.fullmatch(regex, link.name)]:
            return matched
        raise UserError(
            f"--target_regex {regex} matches no linear layer's whole name, such as "
            f"{linears[0].name}."
        )

    def matches(link: Link, name: str) -> bool:
        return name == "all-linear" or f".{link.name}".endswith(f".{name}")

    for name in names:
        if not any(matches(link, name) for link in linears):
            raise UserError(
                f"--target_modules {name} matches no linear layer.{_known(name, linears)} "
                "To train the embedding, the head or a norm, use --modules_to_save."
            )
    return [link for link in linears if any(matches(link, name) for name in names)]


def match_saved(modules: Sequence[Link], names: Sequence[str]) -> list[Link]:
    """As in PEFT, a name selects each module whose name ends with it, with all its children."""

    def matches(link: Link, name: str) -> bool:
        return f"{name}." in f"{link.name}."

    for name in names:
        if not any(matches(link, name) for link in modules):
            raise UserError(f"--modules_to_save {name} matches no module.{_known(name, modules)}")
    saved = {link.parts for link in modules if any(matches(link, name) for name in names)}
    return [link for link in modules if link.parts in saved]  # a tied matrix under both its names


def _known(name: str, links: Sequence[Link]) -> str:
    known = sorted({link.name.rpartition(".")[2] for link in links})
    return f"{did_you_mean(name, known)} This model has {', '.join(known)}."
