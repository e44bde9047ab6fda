"""Resume tensors: each rank writes the pieces that it owns, and any layout reads any box."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from plait.checkpoint.files import (
    PendingTensor,
    StoredTensor,
    in_files,
    list_tensors,
    open_safetensors,
    write_tensors,
)
from plait.errors import UserError
from plait.parallel.sharding import Box, overlap, shape_of, within

# Also the most host memory that writing takes.
_MAX_FILE_BYTES = 1 << 28


def write_pieces(folder: Path, rank: int, pieces: Iterable[tuple[str, Box, Tensor]]) -> None:
    """Each file's `starts` metadata gives every piece's offsets in its whole tensor."""
    starts, pending = {}, []
    for name, box, tensor in pieces:
        starts[name] = [edge.start for edge in box]
        pending.append(PendingTensor(name, tuple(tensor.shape), tensor.dtype, tensor.detach))
    for number, tensors in enumerate(in_files(pending, _MAX_FILE_BYTES)):
        metadata = json.dumps({tensor.name: starts[tensor.name] for tensor in tensors})
        write_tensors(folder / f"rank{rank:05}-{number:03}.safetensors", tensors, starts=metadata)


class Pieces:
    """A TensorSource over every rank's files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pieces: dict[str, list[tuple[Box, StoredTensor]]] = defaultdict(list)
        for path in sorted(folder.glob("rank*.safetensors")):
            with open_safetensors(path) as file:
                starts = json.loads(file.metadata()["starts"])
            for name, tensor in list_tensors(path).items():
                edges = zip(starts[name], tensor.shape, strict=True)
                box = tuple(slice(start, start + length) for start, length in edges)
                self._pieces[name].append((box, tensor))

    def __contains__(self, name: str) -> bool:
        return name in self._pieces

    def read(self, name: str, box: Box) -> Tensor:
        output = torch.empty(shape_of(box))
        filled = 0
        for piece_box, tensor in self._pieces.get(name, ()):
            if (shared := overlap(box, piece_box)) is not None:
                output[within(shared, box)] = tensor.read(within(shared, piece_box))
                filled += math.prod(shape_of(shared))
        if filled != output.numel():
            raise UserError(f"{self._folder} is incomplete: part of {name} is missing.")
        return output
