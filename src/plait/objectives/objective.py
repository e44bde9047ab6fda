"""What the engine asks of an objective, and what it offers in return."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Stats


class Output(Protocol):
    """The model's view of one micro-batch. Full logits never exist."""

    def cross_entropy(self, at: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted sum of the losses at some tokens, and each one without a gradient."""


class Objective(Protocol):
    def count(self, examples: Sequence[Example]) -> float:
        """What the summed loss of a whole step is divided by."""

    def empty_stats(self, device: torch.device) -> Stats:
        """Zeros for each metric, so that ranks which compute none can join the sum."""

    def __call__(self, output: Output, batch: Microbatch, scale: float) -> tuple[Tensor, Stats]:
        """The micro-batch's summed loss times `scale`, and its unscaled metrics."""
