"""What the engine asks of an objective, and what it offers in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.batch import Example, Microbatch, Stats
from plait.kernels.cross_entropy import CrossEntropy


class Output(Protocol):
    """The model's view of one micro-batch. Full logits never exist."""

    @property
    def ahead(self) -> Sequence["Output"]:
        """That of each MTP depth, to go with `Microbatch.ahead`."""

    @property
    def reports_documents(self) -> bool:
        """True on one of the CP ranks, which all see the same documents."""

    def cross_entropy(self, weights: Tensor) -> CrossEntropy:
        """Of the targets. It saves a matmul over `log_probs`, but the loss must not scale it."""

    def log_probs(self) -> Tensor:
        """[targets]"""

    def sum_by_document(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [documents, ...], over all CP ranks."""

    def pooled(self) -> Tensor:
        """Each document's last token in fp32: [documents, scores], or its state without a head."""


class PerDocument(Protocol):
    def __call__(
        self,
        read: Callable[[Output, Microbatch], Tensor],
        width: int,
        *,
        with_dropout: bool = False,
        of_reference: bool = False,
    ) -> Tensor:
        """[documents, width] in fp64 on every rank, from a pass over the step without gradients."""


class Objective(ABC):
    """`labels` and `counts` may run on a background thread, ahead of their step."""

    def labels(self, examples: Sequence[Example]) -> dict[str, NDArray]:
        """Arrays to copy to the device with a micro-batch, as its `labels`."""
        return {}

    def notes(
        self, per_document: PerDocument, examples: Sequence[Example], training: bool
    ) -> Tensor | None:
        """Look at the whole step first. Each micro-batch gets its examples' rows as its `notes`."""
        return None

    @abstractmethod
    def counts(self, examples: Sequence[Example]) -> Sequence[float]:
        """For each term of the loss, what its sum over a whole step is divided by."""

    @abstractmethod
    def empty_stats(self, device: torch.device) -> Stats:
        """Zeros for each metric, so that ranks which compute none can join the sum."""

    @abstractmethod
    def __call__(
        self, output: Output, batch: Microbatch, scales: Sequence[float]
    ) -> tuple[Tensor, Stats]:
        """The micro-batch's summed terms, each times its scale, and its unscaled metrics."""
