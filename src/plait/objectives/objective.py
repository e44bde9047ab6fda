"""What the engine asks of an objective, and what it offers in return."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Stats
from plait.kernels.cross_entropy import CrossEntropy


class Output(Protocol):
    """The model's view of one micro-batch. Full logits never exist."""

    @property
    def ahead(self) -> Sequence["Output"]:
        """That of each MTP depth, to go with `Microbatch.ahead`."""

    def cross_entropy(self, at: Tensor, targets: Tensor, weights: Tensor) -> CrossEntropy:
        """At the tokens with these indices."""


class Objective(Protocol):
    def counts(self, examples: Sequence[Example]) -> Sequence[float]:
        """For each term of the loss, what its sum over a whole step is divided by."""

    def empty_stats(self, device: torch.device) -> Stats:
        """Zeros for each metric, so that ranks which compute none can join the sum."""

    def __call__(
        self, output: Output, batch: Microbatch, scales: Sequence[float]
    ) -> tuple[Tensor, Stats]:
        """The micro-batch's summed terms, each times its scale, and its unscaled metrics."""
