"""The record of what a rank asked of its GPU."""

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as modules

from plait.models.block import Block


class Place(NamedTuple):
    source: str  # a line of Plait, `fsdp`, or an autograd node
    layer: int | None  # counts the forward passes through decoder layers
    in_background: bool  # not on the thread that launches the kernels


@dataclass(frozen=True)
class Op:
    name: str
    kind: str
    seconds: float
    inputs: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    place: Place
    is_aligned: bool = True  # False for a matmul that tensor cores cannot run at full speed


@dataclass(frozen=True)
class Collective:
    name: str
    communicator: str
    ranks: tuple[int, ...]
    dtype: torch.dtype
    elements: int | None  # None where the ranks' sizes may differ


@dataclass
class Trace:
    ops: list[Op] = field(default_factory=list)  # that launch work
    syncs: list[Place] = field(default_factory=list)  # where a thread waited for the device
    collectives: list[Collective] = field(default_factory=list)
    layers: int = 0  # forward passes through a decoder layer
    seconds: float = 0.0
    spent: Counter[str] = field(default_factory=Counter)  # the seconds, by what took them

    @property
    def ops_per_layer(self) -> int:
        """The most that a layer launched for a micro-batch, forward and backward."""
        return _most(op.place for op in self.ops)

    @property
    def syncs_per_layer(self) -> int:
        return _most(self.syncs)


def _most(places: Any) -> int:
    layers = Counter(place.layer for place in places if place.layer is not None)
    return max(layers.values(), default=0)


def source_line() -> str:
    frame: Any = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if "/fsdp/" in path:
            return "fsdp"
        if path.endswith("autograd/graph.py") and (node := torch._C._current_autograd_node()):
            return node.name()
        if "/plait/" in path and "/simulator/" not in path and "/tests/" not in path:
            return f"{path.rpartition('/plait/')[2]}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside Plait"


class Layers:
    """Tells which pass through which layer an op belongs to, in the backward pass too."""

    def __init__(self) -> None:
        self.count = 0
        self._in_forward = False
        self._in_backward: int | None = None
        # Autograd numbers its nodes in order. These are the numbers where layers start and stop.
        self._edges: list[int] = []

    @property
    def current(self) -> int | None:
        if (node := torch._C._current_autograd_node()) is None:
            return self.count - 1 if self._in_forward else None
        if "AccumulateGrad" not in node.name():  # That one has no number, and follows its matmul.
            edges = bisect_right(self._edges, node._sequence_nr())
            self._in_backward = edges // 2 if edges % 2 else None
        return self._in_backward

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            modules.register_module_forward_pre_hook(self._cross),
            modules.register_module_forward_hook(self._cross),
        ):
            yield

    def _cross(self, module: nn.Module, *_: Any) -> None:
        if isinstance(module, Block):
            self._in_forward = not self._in_forward
            self.count += self._in_forward
            self._edges.append(torch.autograd._get_sequence_nr())
