"""Where a rank's piece of a parameter lies in the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

# A rectangular part of a tensor, with explicit bounds on every axis.
Box = tuple[slice, ...]
Component = Literal["llm", "vit", "aligner"]


class TensorSource(Protocol):
    """Tensors by Plait's parameter names, from which a rank reads only its own piece."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, box: Box) -> Tensor: ...


@dataclass(frozen=True)
class FirstOf:
    """Reads each tensor from the first source that has it."""

    sources: Sequence[TensorSource]

    def __contains__(self, name: str) -> bool:
        return any(name in source for source in self.sources)

    def read(self, name: str, box: Box) -> Tensor:
        return next(source for source in self.sources if name in source).read(name, box)


def whole(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(edge.stop - edge.start for edge in box)


def overlap(first: Box, second: Box) -> Box | None:
    pairs = zip(first, second, strict=True)
    box = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
    return box if all(edge.start < edge.stop for edge in box) else None


def within(box: Box, outer: Box) -> Box:
    """`box` in the coordinates of a tensor that holds `outer`."""
    pairs = zip(box, outer, strict=True)
    return tuple(slice(edge.start - base.start, edge.stop - base.start) for edge, base in pairs)


@dataclass(frozen=True)
class Split:
    """A rank's range on an axis. `copies` neighbouring ranks hold the same range."""

    length: int
    start: int
    stop: int
    copies: int = 1
    unit: int = 1  # ranges start and stop at its multiples

    def on(self, rank: int, ranks: int) -> "Split":
        """The range of any of the ranks that share the axis."""
        units, parts, part = self.length // self.unit, ranks // self.copies, rank // self.copies
        start, stop = (units * edge // parts * self.unit for edge in (part, part + 1))
        return replace(self, start=start, stop=stop)


@dataclass(frozen=True)
class Init:
    """Normal with deviation `std`, uniform within `bound`, or else `constant`."""

    std: float = 0.0
    bound: float = 0.0
    constant: float = 0.0


@dataclass(frozen=True)
class ParameterSpec:
    axes: tuple[int | Split, ...]
    init: Init
    # Each TP rank that holds a copy computes only its part of the gradient.
    partial_gradient: bool = False
    is_expert: bool = False  # its Split is among EP ranks, and TP ranks are data-parallel for it
    is_buffer: bool = False  # it has no gradient, and stays whole and in fp32
    component: Component = "llm"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length if isinstance(axis, Split) else axis for axis in self.axes)

    @property
    def box(self) -> Box:
        return tuple(
            slice(axis.start, axis.stop) if isinstance(axis, Split) else slice(0, axis)
            for axis in self.axes
        )

    def box_on(self, rank: int, ranks: int) -> Box:
        """The box of any of the TP ranks, or for experts of any of the EP ranks."""
        axes = (axis.on(rank, ranks) if isinstance(axis, Split) else axis for axis in self.axes)
        return replace(self, axes=tuple(axes)).box

    def copies(self, tp_size: int) -> int:
        return next((axis.copies for axis in self.axes if isinstance(axis, Split)), tp_size)


def declare(module: nn.Module, name: str, spec: ParameterSpec) -> None:
    """Give a module this rank's piece of a parameter, as yet without memory."""
    module.register_parameter(name, nn.Parameter(torch.empty(shape_of(spec.box), device="meta")))
    # FSDP and `to_empty` replace parameter objects, so the spec is kept on the module.
    vars(module).setdefault("parameter_specs", {})[name] = spec


def parameter_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    return {
        f"{prefix}.{name}": spec
        for prefix, module in model.named_modules()
        for name, spec in vars(module).get("parameter_specs", {}).items()
    }
