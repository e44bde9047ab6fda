"""Rows for tokens that a model was not trained with."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from plait.checkpoint.files import StoredTensor
from plait.checkpoint.weights import Stored
from plait.kernels.seeding import derive_seed
from plait.models.blueprint import EMBEDDING, HEAD
from plait.models.names import Link
from plait.parallel.sharding import Box, shape_of, whole

_ROWS_AT_ONCE = 4096
_NOISE = 0.1  # of the known rows' spread


def grown_size(vocab_size: int, needed: int) -> int:
    """Spare rows come first. Beyond them, the vocabulary grows to a multiple of 128."""
    return vocab_size if needed <= vocab_size else needed + -needed % 128


@dataclass(frozen=True)
class _Extended(StoredTensor):
    """A new row starts near the mean of the known ones, so that no logit is out of the ordinary."""

    old: StoredTensor
    part: str  # tied copies have the same one, and so get the same rows
    known_rows: int
    new_rows: frozenset[int]  # among the old matrix's

    @cached_property
    def _mean_and_spread(self) -> tuple[Tensor, Tensor]:
        sums = torch.zeros(2, self.shape[1], dtype=torch.float64)
        for start in range(0, self.known_rows, _ROWS_AT_ONCE):
            rows = slice(start, min(start + _ROWS_AT_ONCE, self.known_rows))
            block = self.old.read((rows, slice(0, self.shape[1]))).double()
            sums += torch.stack([block.sum(0), block.square().sum(0)])
        mean, square = sums / self.known_rows
        return mean.float(), (square - mean.square()).clamp(min=0).sqrt().float()

    def read(self, box: Box | None = None) -> Tensor:
        rows, columns = box or whole(self.shape)
        output = torch.empty(shape_of((rows, columns)), dtype=self.dtype)
        if (kept := min(rows.stop, self.old.shape[0]) - rows.start) > 0:
            output[:kept] = self.old.read((slice(rows.start, rows.start + kept), columns))
        for row in (*self.new_rows, *range(self.old.shape[0], self.shape[0])):
            if rows.start <= row < rows.stop:
                mean, spread = self._mean_and_spread
                generator = torch.Generator().manual_seed(derive_seed(self.part, row))
                noise = torch.randn(len(mean), generator=generator)
                output[row - rows.start] = (mean + _NOISE * spread * noise)[columns]
        return output


def with_new_rows(
    stored: Stored, links: Iterable[Link], vocab_size: int, new_ids: Collection[int]
) -> Stored:
    tensors = dict(stored)
    for link in links:
        if link.parts in ((EMBEDDING,), (HEAD,)) and (old := stored.get(link.name)) is not None:
            known = min([*new_ids, old.shape[0]])
            spare = frozenset(row for row in new_ids if row < old.shape[0])
            shape = (vocab_size, old.shape[1])
            tensors[link.name] = _Extended(
                old.path, old.name, shape, old.dtype, old, link.parts[0], known, spare
            )
    return tensors
