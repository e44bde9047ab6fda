"""The forms that data takes between the reader and the objective."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor, device


@dataclass(frozen=True)
class Example:
    """One document. No token of it sees another document."""

    tokens: NDArray[np.integer]  # [length]
    targets: NDArray[np.integer]  # [length] what each position predicts; unread where weight is 0
    weights: NDArray[np.float32]  # [length] each target's weight in the loss
    source: int = 0  # which data set it came from
    routes: NDArray[np.integer] | None = None  # [length, layers, top_k] experts to force

    def __len__(self) -> int:
        return len(self.tokens)


# What the batch sizes count: one example, or one pack of them.
Sample = tuple[Example, ...]


@dataclass(frozen=True)
class Microbatch:
    """One rank's share of some documents, laid end to end on one token axis.

    `lengths` describes the whole stream. The tensors hold the tokens of this context-parallel rank.
    """

    lengths: tuple[int, ...]
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    documents: Tensor  # [tokens] index into `lengths`
    supervised: Tensor  # [targets] indices of the tokens whose weight is not 0
    targets: Tensor  # [targets]
    weights: Tensor  # [targets]
    sources: Tensor  # [targets]
    is_real: Tensor  # [tokens] false for filler, which no metric or balance loss counts
    routes: Tensor | None = None  # [tokens, layers, top_k]
    ahead: tuple[Microbatch, ...] = ()  # for MTP depth d, each document shifted left by d
    dropout_seed: int = 0


@dataclass(frozen=True)
class Stat:
    """A metric, scalar or vector, as a sum and its weight: these add up over batches and ranks."""

    total: Tensor
    weight: Tensor

    @classmethod
    def zeros(cls, device: device, *shape: int) -> Stat:
        import torch

        return cls(*torch.zeros(2, *shape, dtype=torch.float64, device=device))

    def __add__(self, other: Stat) -> Stat:
        return Stat(self.total + other.total, self.weight + other.weight)

    @property
    def mean(self) -> Tensor:
        """NaN where nothing was counted."""
        return self.total / self.weight


Stats = dict[str, Stat]


def add_stats(left: Stats, right: Stats) -> Stats:
    return left | {
        name: left[name] + stat if name in left else stat for name, stat in right.items()
    }
