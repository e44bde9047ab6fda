"""A corpus's images and videos, in flat arrays like its tokens."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plait.batch import Media
from plait.data.media.items import Item

if TYPE_CHECKING:
    from plait.data.media.formats import MediaFormat
    from plait.data.media.placing import Placed

DTYPES = {"starts": "<i8", "stops": "<i8", "checksums": "<u4", "items": "u1", "item_ends": "<i8"}


@dataclass(frozen=True)
class MediaTable:
    format: MediaFormat
    starts: NDArray[np.int64]  # [items] positions in the corpus, ascending
    stops: NDArray[np.int64]
    checksums: NDArray[np.uint32]
    items: NDArray[np.uint8]  # JSON
    item_ends: NDArray[np.int64]

    @classmethod
    def of(cls, format: MediaFormat, placed: Sequence[Placed]) -> MediaTable:
        texts = [each.item.to_json() for each in placed]
        return cls(
            format,
            np.array([each.span.start for each in placed], np.int64),
            np.array([each.span.stop for each in placed], np.int64),
            np.array([zlib.crc32(b"%r" % each.item.checksums) for each in placed], np.uint32),
            np.frombuffer(b"".join(texts), np.uint8),
            np.cumsum([len(text) for text in texts], dtype=np.int64),
        )

    def __len__(self) -> int:
        return len(self.starts)

    def within(self, start: int, tokens: NDArray[np.integer]) -> tuple[Media, ...]:
        """Those of the document whose `tokens` begin at `start`."""
        found = []
        for n in range(*self.starts.searchsorted([start, start + len(tokens)])):
            text = self.items[self.item_ends[n - 1] if n else 0 : self.item_ends[n]].tobytes()
            span = range(self.starts[n] - start, self.stops[n] - start)
            found.append(Item.from_json(text).as_media(tokens, span, self.format))
        return tuple(found)

    def clear_of(self, pieces: NDArray[np.int64]) -> NDArray[np.int64]:
        """The pieces, less any item that one of their ends would cut through."""
        pieces = pieces.copy()
        for side, edges in ((0, self.stops), (1, self.starts)):
            cuts = pieces[:, side]
            last_begun = self.starts.searchsorted(cuts) - 1
            is_cut = (last_begun >= 0) & (cuts < self.stops[last_begun])
            pieces[is_cut, side] = edges[last_begun[is_cut]]
            if side == 1:
                pieces[is_cut, 2] = pieces[is_cut, 1]
        return pieces
