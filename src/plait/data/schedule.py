"""Which samples each step takes. The seed and the step's number decide it, and nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from plait.batch import Sample
from plait.config import Config
from plait.data.corpus import Positions
from plait.data.samples import Samples, permutation
from plait.errors import UserError

Cursor = dict[str, Any]

_MAX_EPOCH = 1 << 28


@dataclass(frozen=True)
class Batch:
    """One step's samples."""

    samples: list[Sample]
    cursor: Cursor  # the position after this batch, as JSON values
    epoch: float  # epochs done after this batch
    is_last: bool


class Schedule:
    def __init__(self, sets: Sequence[Samples], config: Config) -> None:
        self._sets, self._config = sets, config
        self.sizes = [len(samples) for samples in sets]  # what an epoch takes from each set
        if shares := config.interleave_prob:
            scale = max(size / share for size, share in zip(self.sizes, shares, strict=True))
            if scale * sum(shares) > max(_MAX_EPOCH, 4 * sum(self.sizes)):
                raise UserError(
                    f"--interleave_prob would make an epoch of {scale * sum(shares):.3g} samples. "
                    "Raise the smallest share, or take fewer rows of its data set with #N."
                )
            self.sizes = [round(share * scale) for share in shares]
        self._steps_per_epoch = -(-sum(self.sizes) // config.global_batch_size)
        epochs = Fraction(str(config.num_train_epochs or 1))  # exact: 1.1 × 10 is not above 11
        self.total_steps = config.train_iters or math.ceil(epochs * self._steps_per_epoch)

    def batches(self, cursor: Cursor | None) -> Iterator[Batch]:
        size, order = self._config.global_batch_size, None
        for step in range(cursor["step"] if cursor else 0, self.total_steps):
            epoch, place = divmod(step, self._steps_per_epoch)
            if order is None or place == 0:
                order = self._order(epoch)
            chosen = order[place * size : (place + 1) * size].tolist()
            samples = [self._sets[source][index] for source, index in chosen]
            done = epoch + (place * size + len(samples)) / len(order)
            yield Batch(samples, {"step": step + 1}, done, step + 1 == self.total_steps)

    def _order(self, epoch: int) -> Positions:
        """[samples, 2]: the data set and the index of each of the epoch's samples."""
        config, parts = self._config, []
        for source, (samples, size) in enumerate(zip(self._sets, self.sizes, strict=True)):
            # A set that repeats goes on where the last epoch left it, so no row is favoured.
            indices = (np.arange(size) + epoch * size) % len(samples)
            parts.append(np.stack([np.full(size, source), indices], axis=1))
        order = np.concatenate(parts)
        if config.train_dataloader_shuffle or config.dataset_shuffle:
            turn = epoch if config.train_dataloader_shuffle else 0
            order = order[permutation(len(order), config.seed, turn)]
        if config.interleave_prob:  # spread each set evenly, so that every step has the asked mix
            places = np.concatenate([(np.arange(size) + 0.5) / size for size in self.sizes])
            by_set = order[np.argsort(order[:, 0], kind="stable")]
            order = by_set[np.argsort(places, kind="stable")]
        return order
