"""A family's name table: how Plait's parameters make up transformers' tensors."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from plait.parallel.sharding import Box, TensorSource, whole

Shapes = Mapping[str, tuple[int, ...]]

# How a tensor is stored, given Plait's [out, in] or [experts, out, in]. PEFT folds the experts into
# the rows of A, [experts × rank, in], and into the columns of B, [out, rank × experts].
# A depthwise convolution's [channels, taps] is stored as [channels, 1, taps].
Arrangement = Literal["plain", "transposed", "depthwise", "experts in rows", "experts in columns"]


@dataclass(frozen=True)
class Link:
    """One of transformers' modules or tensors, and Plait's that it consists of.

    Several `parts` are stacked by rows.
    """

    name: str
    parts: tuple[str, ...]
    arrangement: Arrangement = "plain"
    expert: int | None = None  # it holds only this one of a stack of experts

    @property
    def is_experts(self) -> bool:
        return ".experts." in self.parts[0]

    @property
    def modules(self) -> tuple[str, ...]:
        """Plait's modules, also where transformers has a bare tensor, as it does for experts."""
        return tuple(part.removesuffix(".weight") for part in self.parts)

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        stand_ins = [torch.empty(shapes[part], device="meta") for part in self.parts]
        return tuple(self._arrange([self._select(tensor) for tensor in stand_ins]).shape)

    def join(self, fetch: Callable[[str], Tensor]) -> Tensor:
        """From whole parts to transformers' tensor."""
        return self._arrange([self._select(fetch(part)) for part in self.parts])

    def read(self, source: TensorSource, shapes: Shapes) -> Tensor:
        """Like `join`, reading no other expert than its own."""
        if self.expert is None:
            return self.join(lambda part: source.read(part, whole(shapes[part])))
        expert = slice(self.expert, self.expert + 1)
        boxes = {part: (expert, *whole(shapes[part][1:])) for part in self.parts}
        return self._arrange([source.read(part, box)[0] for part, box in boxes.items()])

    def cut(self, read: Callable[[Box], Tensor], part: str, box: Box, shapes: Shapes) -> Tensor:
        """From transformers' tensor to a box of one part, reading little more than that."""
        rows = max(len(box) - 2, 0)
        offset = sum(shapes[earlier][rows] for earlier in self.parts[: self.parts.index(part)])
        shifted = slice(box[rows].start + offset, box[rows].stop + offset)
        box = (*box[:rows], shifted, *box[rows + 1 :])
        if self.arrangement == "plain":
            return read(box) if self.expert is None else read(box[1:])[None]
        if self.arrangement == "transposed":
            return read((*box[:-2], box[-1], box[-2])).mT
        if self.arrangement == "depthwise":
            return read((box[0], slice(0, 1), box[1]))[:, 0]
        folded, experts = read(whole(self.shape(shapes))), shapes[part][0]
        if self.arrangement == "experts in rows":
            return folded.unflatten(0, (experts, -1))[box]
        return folded.unflatten(1, (-1, experts)).permute(2, 0, 1)[box]

    def _select(self, tensor: Tensor) -> Tensor:
        return tensor if self.expert is None else tensor[self.expert]

    def _arrange(self, parts: list[Tensor]) -> Tensor:
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=max(parts[0].ndim - 2, 0))
        match self.arrangement:
            case "transposed":
                return joined.mT.contiguous()
            case "depthwise":
                return joined[:, None]
            case "experts in rows":
                return joined.flatten(0, 1)
            case "experts in columns":
                return joined.permute(1, 2, 0).flatten(1)
        return joined


def under(name: str, part: str, rows: Iterable[Link]) -> list[Link]:
    """The rows with a prefix on each side."""
    return [
        replace(row, name=name + row.name, parts=tuple(part + own for own in row.parts))
        for row in rows
    ]


def renames(names: Mapping[str, str]) -> tuple[Link, ...]:
    return tuple(Link(theirs, (ours,)) for theirs, ours in names.items())


def tensors_of(rows: Iterable[Link], parameters: Collection[str]) -> list[Link]:
    """The links of these rows' tensors, for the parameters that a model has."""
    links = []
    for row in rows:
        if row.parts[0] in parameters:
            links.append(row)
        links += [
            Link(
                f"{row.name}.{kind}",
                tuple(f"{part}.{kind}" for part in row.parts),
                row.arrangement if kind == "weight" else "plain",
            )
            for kind in ("weight", "bias")
            if f"{row.parts[0]}.{kind}" in parameters
        ]
    return links
