"""Tokenised documents, end to end in flat arrays that may be mapped from disk."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from plait.batch import Example

if TYPE_CHECKING:
    from plait.data.media.table import MediaTable

Positions = NDArray[np.int64]

_MAX_COLUMNS = 1000
_MAX_STAMPS = 20_000  # each start looks at them all


@dataclass
class Tally:
    """What reading found, for the user to see."""

    kind: str = ""  # conversations, text or token ids
    largest_id: int = 0
    formats: Counter[str] = field(default_factory=Counter)
    columns: dict[str, bool] = field(default_factory=dict)  # whether each one was used
    notes: Counter[str] = field(default_factory=Counter)  # how many rows each one is about
    bad_rows: int = 0
    first_errors: list[str] = field(default_factory=list)
    # As JSON. Each name or whole number is listed, and one example of each other kind of label.
    labels: list[str] = field(default_factory=list)
    media: int = 0  # images and videos
    stamps: dict[str, list[int] | None] = field(default_factory=dict)  # of image files, by path

    def count_label(self, label: Any) -> None:
        kinds: list[Any]
        if isinstance(label, list) and not (label and all(type(item) is float for item in label)):
            kinds = [[item] for item in label] or [[]]
        elif isinstance(label, list):
            kinds = [[0.5] * len(label)]
        else:
            kinds = [0.5 if isinstance(label, float) and label % 1 else label]
        self.labels += [text for text in map(json.dumps, kinds) if text not in self.labels]

    def add(self, other: Tally) -> None:
        self.kind = self.kind or other.kind
        self.largest_id = max(self.largest_id, other.largest_id)
        self.formats += other.formats
        self.columns = dict(islice((self.columns | other.columns).items(), _MAX_COLUMNS))
        self.notes += other.notes
        self.labels = list(dict.fromkeys(self.labels + other.labels))
        self.media += other.media
        if len(self.stamps) < _MAX_STAMPS * (1 + bool(other.bad_rows)):  # a bad one may be mended
            self.stamps |= other.stamps
        self.bad_rows += other.bad_rows
        self.first_errors = (self.first_errors + other.first_errors)[:3]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Tally:
        tally = cls(**values)
        tally.formats, tally.notes = Counter(tally.formats), Counter(tally.notes)
        return tally


@dataclass(frozen=True)
class Corpus:
    """Positions count from the start of `tokens`. A span is a run of tokens to be learnt."""

    tokens: NDArray[np.integer]
    ends: Positions  # [documents]
    span_starts: Positions  # [spans] ascending
    span_stops: Positions  # [spans]
    span_weights: NDArray[np.float32]  # [spans] none is 0
    routes: NDArray[np.int16] = field(default_factory=lambda: np.zeros(0, np.int16))  # or none
    route_shape: tuple[int, int] | None = None  # of each token's part of the flat `routes`
    # Where a row has several documents, it is one document here, and these are its parts.
    part_ends: Positions = field(default_factory=lambda: np.zeros(0, np.int64))
    labels: NDArray[np.uint8] = field(default_factory=lambda: np.zeros(0, np.uint8))  # JSON
    label_ends: Positions = field(default_factory=lambda: np.zeros(0, np.int64))  # [documents]
    media: MediaTable | None = None

    @property
    def has_parts(self) -> bool:
        return len(self.label_ends) > 0

    def longest_parts(self, pieces: Positions) -> Positions:
        """What --max_length limits."""
        if not self.has_parts:
            return pieces[:, 1] - pieces[:, 0]
        longest = np.zeros(len(self.ends), np.int64)
        rows = np.searchsorted(self.ends, self.part_ends)
        np.maximum.at(longest, rows, np.diff(self.part_ends, prepend=0))
        return longest[np.searchsorted(self.ends, pieces[:, 1])] * (pieces[:, 1] > pieces[:, 0])

    def examples(self, piece: list[int], source: int, keep: slice = slice(None)) -> list[Example]:
        """A piece's documents. Of each part, only the tokens in `keep` stay."""
        if not self.has_parts:
            return [self.example(piece, source)]
        row = int(self.ends.searchsorted(piece[1]))
        label = self.labels[self.label_ends[row - 1] if row else 0 : self.label_ends[row]]
        first, last = self.part_ends.searchsorted(piece[:2], side="right")
        kept = [range(*ends)[keep] for ends in pairwise([piece[0], *self.part_ends[first:last]])]
        pieces = self.clear_of_media(
            np.array([(span.start, span.stop, span.stop) for span in kept])
        )
        parts = (self.example(part, source) for part in pieces.tolist())
        value = json.loads(label.tobytes())
        return [replace(part, part=number, label=value) for number, part in enumerate(parts)]

    def clear_of_media(self, pieces: Positions) -> Positions:
        return self.media.clear_of(pieces) if self.media else pieces

    def documents(self) -> Positions:
        """Every document, as a piece: [documents, 3].

        A piece is (start, stop, reach). Its inputs are tokens[start:stop] and its targets are
        tokens[start + 1 : reach], so `reach` is `stop + 1` where the document goes on.
        """
        starts = np.concatenate([[0], self.ends])[:-1]
        return np.stack([starts, self.ends, self.ends], axis=1)

    def has_targets(self, pieces: Positions) -> NDArray[np.bool_]:
        if self.has_parts:
            return pieces[:, 1] > pieces[:, 0]
        first, reach = pieces[:, 0] + 1, pieces[:, 2]
        spans_before = np.searchsorted(self.span_stops, first, side="right")
        return (first < reach) & (np.searchsorted(self.span_starts, reach) > spans_before)

    def learns_everything(self) -> bool:
        covered = (self.span_stops - self.span_starts).sum()
        return bool(covered == len(self.tokens) and np.all(self.span_weights == 1))

    def example(self, piece: list[int], source: int) -> Example:
        start, stop, reach = piece
        tokens = self.tokens[start:reach].astype(np.int64)
        targets = np.zeros(stop - start, np.int64)
        targets[: len(tokens) - 1] = tokens[1:]
        weights = np.zeros(stop - start, np.float32)
        first = start + 1
        after = self.span_stops.searchsorted(first, side="right")
        for span in range(after, self.span_starts.searchsorted(reach)):
            low, high = max(self.span_starts[span], first), min(self.span_stops[span], reach)
            weights[low - first : high - first] = self.span_weights[span]
        routes = self.route_shape and self.routes.reshape(-1, *self.route_shape)[start:stop]
        tokens = tokens[: stop - start]
        media = self.media.within(start, tokens) if self.media else ()
        return Example(tokens, targets, weights, source, routes, media=media)
