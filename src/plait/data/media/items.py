"""An image or video as the token cache keeps it: all but its pixels."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from plait.batch import Grid, Media
from plait.data.media import frames
from plait.data.records import BadRow
from plait.errors import UserError

if TYPE_CHECKING:
    from plait.data.media.formats import MediaFormat


@dataclass(frozen=True)
class Item:
    place: str  # of its row
    frames: list[str]
    checksums: list[int]
    grid: Grid
    token_id: int

    def to_json(self) -> bytes:
        return json.dumps(vars(self)).encode()

    @classmethod
    def from_json(cls, content: bytes) -> Item:
        values = json.loads(content)
        return cls(**values | {"grid": tuple(values["grid"])})

    def as_media(self, tokens: NDArray[np.integer], span: range, format: MediaFormat) -> Media:
        """`span` is the part of the document's `tokens` that spells it."""
        places = span.start + np.flatnonzero(tokens[span.start : span.stop] == self.token_id)
        return Media(places, self.grid, partial(self._decode, format))

    def _decode(self, format: MediaFormat) -> NDArray[np.float32]:
        try:
            return format.pixels(list(map(frames.load, self.frames, self.checksums)), self.grid)
        except BadRow as error:
            raise UserError(f"{self.place}: {error}.") from None
