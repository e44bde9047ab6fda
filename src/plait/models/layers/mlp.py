"""The dense feed-forward layer, gated or not. TP ranks divide its width."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from plait.kernels.swiglu import SWIGLU
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import ColumnLinear, RowLinear, columns_of
from plait.models.layers.recompute import forgetting
from plait.models.layers.sublayer import Kept, Sublayer

# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: str
    gated: bool
    bias: bool = False

    def build(self, context: BuildContext, layer: int) -> Sublayer:
        return Mlp(self, context)

    def activation_for(
        self, context: BuildContext, width: int, *, is_expert: bool = False
    ) -> Callable[..., Tensor]:
        """Return a function with the arguments of `kernels.swiglu.swiglu`."""
        if self.gated and self.activation == "silu":
            return context.kernels.choose(SWIGLU, width, is_expert)
        return self._activate

    def _activate(
        self, x: Tensor, up: Tensor | None = None, scales: Tensor | None = None
    ) -> Tensor:
        if self.gated and up is None:
            x, up = x.chunk(2, dim=-1)
        output = ACTIVATIONS[self.activation](x)
        output = output if up is None else output * up
        return output if scales is None else output * scales[:, None].to(x.dtype)

    def kept(self, hidden_size: int) -> Kept:
        inputs = 1 if not self.gated else 2 if self.activation == "silu" else 3
        return Kept(inputs * self.width, self.width, is_cheap=True, passing=3 * self.width)

    def flops(self, hidden_size: int, length: int) -> float:
        return 2 * (3 if self.gated else 2) * length * hidden_size * self.width

    def objection_to_tp(self, tp: int) -> str | None:
        return f"TP{tp} is more than the MLP's width, {self.width}." if tp > self.width else None

    def shrunk(self) -> "MlpSpec":
        return replace(self, width=min(self.width, 128))


class Mlp(Sublayer):
    def __init__(self, spec: MlpSpec, context: BuildContext) -> None:
        super().__init__(context)
        self.spec, self.recompute = spec, context.options.recompute_activations
        width = context.tp.split_evenly(spec.width)
        if spec.gated:
            self.gate = ColumnLinear(context, width, bias=spec.bias)
        self.up = ColumnLinear(context, width, bias=spec.bias)
        self.down = RowLinear(context, width, bias=spec.bias)
        self._activate = spec.activation_for(context, len(self.up.weight))

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        inputs = columns_of([self.gate, self.up] if self.spec.gated else [self.up], x, stream)
        activated = self._activate(*inputs)
        with forgetting(self.recompute, (activated, lambda: self._activate(*inputs))):
            return self.down(activated, stream)
