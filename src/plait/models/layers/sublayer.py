"""The two halves of a decoder layer, the mixer and the MLP, have this form."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from plait.models.layers.context import BuildContext, Stream
from plait.parallel.subsets import take


class Sublayer(nn.Module):
    """`forward(enter(x), stream)` gives an update to the residual stream `x`, once normalised.

    Its input holds the tokens of `stream.subset` only. A mixer spreads them out again to mix them.
    """

    enters_at_once = True  # `enter` is where its TP ranks sum the input's gradient

    def __init__(self, context: BuildContext) -> None:
        super().__init__()
        self.context = context

    def enter(self, x: Tensor, stream: Stream) -> Tensor:
        """A step of its own, so that selective recomputation need not keep the result."""
        return take(self.context.tp.enter(x, stream.overlapped), stream.subset)


@dataclass(frozen=True)
class Kept:
    """The numbers that a token leaves for the backward pass, its input aside, over all TP ranks."""

    always: float
    for_output: float  # the matmuls' own inputs, if their matrices learn
    is_cheap: bool = False  # selective recomputation drops `for_output`
    passing: float = 0  # while the layer's own backward pass runs
    forgettable: float = 0  # of `always`, which selective recomputation drops unless there is CP


class SublayerSpec(Protocol):
    def build(self, context: BuildContext, layer: int) -> Sublayer: ...

    def flops(self, hidden_size: int, length: int) -> float:
        """Of one document's forward pass."""

    def kept(self, hidden_size: int) -> Kept: ...

    def objection_to_tp(self, tp: int) -> str | None: ...

    def shrunk(self) -> "SublayerSpec":
        """A tiny layer that allows the same layouts."""
