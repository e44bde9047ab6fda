"""The two halves of a decoder layer, the mixer and the MLP, have this form."""

from typing import Protocol

from torch import Tensor, nn

from plait.models.layers.context import BuildContext


class Sublayer(nn.Module):
    """`forward(enter(x), stream)` gives an update to the residual stream `x`, once normalised."""

    def __init__(self, context: BuildContext) -> None:
        super().__init__()
        self.context = context

    def enter(self, x: Tensor) -> Tensor:
        """A step of its own, so that selective recomputation need not keep the result."""
        return self.context.tp.enter(x)


class SublayerSpec(Protocol):
    def build(self, context: BuildContext, layer: int) -> Sublayer: ...

    def flops(self, hidden_size: int, length: int) -> float:
        """Of one document's forward pass."""

    def objection_to_tp(self, tp: int) -> str | None: ...

    def shrunk(self) -> "SublayerSpec":
        """A tiny layer that allows the same layouts."""
