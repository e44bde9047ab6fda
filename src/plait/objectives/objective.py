"""What the engine asks of an objective, and what it offers in return."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Sample, Stats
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
        """Of the targets. It saves one product with the head over weighing `log_probs`."""

    def log_probs(self) -> Tensor:
        """[targets]"""

    def sum_by_document(self, values: Tensor) -> Tensor:
        """From [targets, ...] to [documents, ...], over all CP ranks."""

    def pooled(self) -> Tensor:
        """Each document's last token in fp32: [documents, scores], or its state without a head."""


class Model(Protocol):
    def per_document(
        self,
        samples: Sequence[Sample],
        read: Callable[[Output, Microbatch], Tensor],
        width: int,
        *,
        with_dropout: bool = False,
        of_reference: bool = False,
    ) -> Tensor:
        """[documents, width] in fp64 on every rank, from a pass without gradients."""


class Objective(ABC):
    def prepare(self, model: Model, samples: Sequence[Sample], training: bool) -> Sequence[Sample]:
        """A chance to look at the whole step first, and to note the findings on its examples."""
        return samples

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


def relabelled(samples: Sequence[Sample], labels: Iterable[Any]) -> list[Sample]:
    """With one label for each document, in order."""
    each = iter(labels)
    return [tuple(replace(example, label=next(each)) for example in sample) for sample in samples]
