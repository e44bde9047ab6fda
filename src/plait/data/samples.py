"""From a corpus to the samples that steps are made of: choose rows, fit their length, pack."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from plait.batch import Example, Sample
from plait.config.data import DataSettings
from plait.data.corpus import Corpus, Positions
from plait.data.encode import TEXT
from plait.data.packing import cut_windows, pack_end_to_end, pack_whole
from plait.errors import UserError

KEPT, TOO_LONG, NOTHING_TO_LEARN, SHORTENED, SPLIT = "kept", "long", "idle", "shortened", "split"


def permutation(count: int, *key: int) -> Positions:
    """A shuffle that the key fixes. NumPy promises this raw stream, but not `Generator`'s."""
    return np.argsort(np.random.PCG64([len(key), *key]).random_raw(count), kind="stable")


@dataclass(frozen=True)
class Samples:
    """The examples or packs of one data set."""

    corpus: Corpus
    pieces: Positions  # [pieces, 3]
    bounds: Positions  # [samples + 1] indices into `pieces`
    source: int
    rows: Positions  # [rows, 3] whole, and with those that were dropped
    counts: Counter[str]  # what became of those rows
    keep: slice = field(default_factory=lambda: slice(None))  # of each part of a row that has parts

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Sample:
        pieces = self.pieces[self.bounds[index] : self.bounds[index + 1]].tolist()
        return tuple(example for piece in pieces for example in self.examples(piece))

    def examples(self, piece: list[int]) -> list[Example]:
        return self.corpus.examples(piece, self.source, self.keep)


@dataclass(frozen=True)
class Sampler:
    settings: DataSettings
    max_length: int
    seed: int

    def choose_rows(
        self, corpus: Corpus, wanted: int | None, held_out_share: float, by_window: bool
    ) -> tuple[Positions, Positions]:
        """The rows to train on, and those held out. A repeated row is never held out."""
        rows = corpus.documents()
        if by_window and self._strategy(TEXT) == "split" and (wanted or held_out_share):
            rows = cut_windows(rows, self.max_length)  # a whole text file is only one row
        order = np.arange(len(rows))
        if self.settings.dataset_shuffle:
            order = permutation(len(rows), self.seed)
        order = order[:wanted]
        held = max(1, round(len(order) * held_out_share)) if held_out_share and len(order) else 0
        training, held_out = order[: len(order) - held], np.sort(order[len(order) - held :])
        if wanted and len(training):
            training = np.resize(training, wanted - held)
        return rows[training], rows[held_out]

    def samples(
        self, corpus: Corpus, rows: Positions, kind: str, source: int, *, pack: bool
    ) -> Samples:
        strategy, counts = self._strategy(kind, bool(corpus.media)), Counter[str]()
        pieces = rows[corpus.has_targets(rows)]
        too_long = corpus.longest_parts(pieces) > self.max_length
        keep = slice(-self.max_length, None) if strategy == "left" else slice(self.max_length)
        if strategy == "delete":
            counts[TOO_LONG], pieces = int(too_long.sum()), pieces[~too_long]
        elif strategy == "split":
            counts[SPLIT] = int(too_long.sum())
        elif corpus.has_parts:  # each is cut as it is read
            counts[SHORTENED] = int(too_long.sum())
        else:
            if strategy == "left":
                pieces[too_long, 0] = pieces[too_long, 1] - self.max_length
            else:
                pieces[too_long, 1:] = pieces[too_long, :1] + self.max_length
            pieces = corpus.clear_of_media(pieces)
            useful = corpus.has_targets(pieces)
            counts[SHORTENED], pieces = int((too_long & useful).sum()), pieces[useful]
        counts[KEPT] = len(pieces)
        counts[NOTHING_TO_LEARN] = len(rows) - len(pieces) - counts[TOO_LONG]

        if pack and strategy == "split" and self._flows(kind):
            pieces, bounds = pack_end_to_end(pieces, self.max_length)
            if len(pieces):  # a pack may hold nothing but the end of a document
                useful = np.logical_or.reduceat(corpus.has_targets(pieces), bounds[:-1])
                sizes = np.diff(bounds)
                pieces, bounds = (
                    pieces[np.repeat(useful, sizes)],
                    np.append(0, sizes[useful].cumsum()),
                )
        else:
            if counts[SPLIT]:
                pieces = cut_windows(pieces, self.max_length)
                pieces = pieces[corpus.has_targets(pieces)]
            bounds = np.arange(len(pieces) + 1)
            if pack:
                pieces, bounds = pack_whole(pieces, self.max_length)
        return Samples(corpus, pieces, bounds, source, rows, counts, keep)

    def _flows(self, kind: str) -> bool:
        """Whether a row may be cut anywhere."""
        return kind == TEXT or self.settings.stage == "pt"

    def _strategy(self, kind: str, has_media: bool = False) -> str:
        given = self.settings.truncation_strategy
        if given == "split" and has_media:
            raise UserError(
                "--truncation_strategy split would part images from their text. Use delete, left "
                "or right."
            )
        return given or ("split" if self._flows(kind) and not has_media else "delete")
