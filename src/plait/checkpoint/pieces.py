"""Resume tensors: each rank writes the pieces that it owns, and any layout reads any box."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.files import (
    Checksums,
    PendingTensor,
    StoredTensor,
    in_files,
    list_tensors,
    open_safetensors,
    write_tensors,
)
from plait.errors import UserError
from plait.parallel.sharding import Box, overlap, shape_of, within

# Small enough for many ranks to share the checking of one rank's files.
_MAX_FILE_BYTES = 1 << 28


class Piece(NamedTuple):
    name: str
    box: Box
    tensor: Tensor


def write_pieces(folder: Path, kind: str, rank: int, pieces: Iterable[Piece]) -> Checksums:
    """Each file's `starts` metadata gives every piece's offsets in its whole tensor."""
    starts, pending, written = {}, [], {}
    for name, box, tensor in pieces:
        starts[name] = [edge.start for edge in box]
        pending.append(PendingTensor(name, tuple(tensor.shape), tensor.dtype, tensor.detach))
    for number, tensors in enumerate(in_files(pending, _MAX_FILE_BYTES)):
        path = folder / f"{kind}-rank{rank:05}-{number:03}.safetensors"
        metadata = json.dumps({tensor.name: starts[tensor.name] for tensor in tensors})
        written[path] = write_tensors(path, tensors, starts=metadata)
    return written


class Pieces:
    """A TensorSource over every rank's files."""

    def __init__(self, folder: Path, kind: str = "*") -> None:
        self._folder = folder
        self._pieces: dict[str, list[tuple[Box, StoredTensor]]] = defaultdict(list)
        for path in sorted(folder.glob(f"{kind}-rank*.safetensors")):
            with open_safetensors(path) as file:
                starts = json.loads(file.metadata()["starts"])
            for name, tensor in list_tensors(path).items():
                edges = zip(starts[name], tensor.shape, strict=True)
                box = tuple(slice(start, start + length) for start, length in edges)
                self._pieces[name].append((box, tensor))

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def read(self, name: str, box: Box) -> Tensor:
        pieces = self._pieces.get(name, [])
        output = torch.empty(shape_of(box), dtype=pieces[0][1].dtype if pieces else None)
        filled = 0
        for piece_box, tensor in pieces:
            if (shared := overlap(box, piece_box)) is not None:
                output[within(shared, box)] = tensor.read(within(shared, piece_box))
                filled += math.prod(shape_of(shared))
        if filled != output.numel():
            raise UserError(f"{self._folder} is incomplete: part of {name} is missing.")
        return output
