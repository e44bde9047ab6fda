"""Dropout whose mask depends on the micro-batch and the place, so it needs no saved state."""

import torch.nn.functional as F
from torch import Tensor, nn

from plait.kernels.seeding import derive_seed, seeded
from plait.models.layers.context import Stream


class Dropout(nn.Module):
    def __init__(self, rate: float, *place: int | str) -> None:
        """Ranks that hold the same activations must give the same `place`."""
        super().__init__()
        self.rate, self.place = rate, place

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if not (self.training and self.rate):
            return x
        with seeded(derive_seed(stream.dropout_seed, *self.place), x.device):
            return F.dropout(x, self.rate)
