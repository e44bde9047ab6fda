"""Dropout whose mask depends on the micro-batch and the place, so it needs no saved state."""

import torch.nn.functional as F
from torch import Tensor, nn

from plait.kernels.seeding import derive_seed, seeded
from plait.models.layers.context import BuildContext, Stream


class Dropout(nn.Module):
    def __init__(self, rate: float, *place: int | str) -> None:
        """Ranks that hold the same activations must give the same `place`."""
        super().__init__()
        self.rate, self.place = rate, place

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if not (self.training and self.rate):
            return x
        with seeded(derive_seed(stream.batch.dropout_seed, *self.place), x.device):
            return F.dropout(x, self.rate)


def hidden_dropout(context: BuildContext, *place: int | str) -> Dropout:
    """For the residual stream, which TP ranks share unless they divide its tokens."""
    rank = context.tp.group.rank if context.tp.sequence_parallel else 0
    return Dropout(context.options.hidden_dropout, *place, rank)
