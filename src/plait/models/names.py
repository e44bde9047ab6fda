"""A family's name table: how Plait's parameters make up transformers' tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.parallel.sharding import Box

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Link:
    """One of transformers' modules or tensors, and Plait's that it consists of.

    Several `parts` are stacked by rows. A `transposed` matrix is stored as [in, out].
    """

    name: str
    parts: tuple[str, ...]
    transposed: bool = False

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        shape = (sum(shapes[part][0] for part in self.parts), *shapes[self.parts[0]][1:])
        return shape[::-1] if self.transposed else shape

    def join(self, fetch: Callable[[str], Tensor]) -> Tensor:
        """From whole parts to transformers' tensor."""
        parts = [fetch(part) for part in self.parts]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined.t().contiguous() if self.transposed else joined

    def cut(self, read: Callable[[Box], Tensor], part: str, box: Box, shapes: Shapes) -> Tensor:
        """From transformers' tensor to a box of one part, reading no more than that."""
        offset = sum(shapes[earlier][0] for earlier in self.parts[: self.parts.index(part)])
        box = (slice(box[0].start + offset, box[0].stop + offset), *box[1:])
        return read(box[::-1]).t() if self.transposed else read(box)


def for_each_layer(table: Iterable[Link], layers: int) -> list[Link]:
    """Write out the rows that hold `{i}`."""
    return [
        Link(row.name.format(i=i), tuple(part.format(i=i) for part in row.parts), row.transposed)
        for row in table
        for i in range(layers if "{i}" in row.name else 1)
    ]


def tensors_of(modules: Iterable[Link], parameters: Collection[str]) -> list[Link]:
    """The links of these modules' tensors, for the parameters that a model has."""
    return [
        Link(
            f"{module.name}.{kind}",
            tuple(f"{part}.{kind}" for part in module.parts),
            module.transposed and kind == "weight",
        )
        for module in modules
        for kind in ("weight", "bias")
        if f"{module.parts[0]}.{kind}" in parameters
    ]
