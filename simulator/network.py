"""Collectives, in a world where every other rank does just what this one does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from plait.parallel.world import World
from simulator import prices, rules, values
from simulator.trace import Collective

if TYPE_CHECKING:
    from simulator.gpu import Gpu

T = TypeVar("T")


@dataclass(frozen=True)
class SimulatedWorld(World):
    """The host's side of the ranks: each of them has this one's values."""

    def barrier(self) -> None:
        pass

    def broadcast(self, value: T) -> T:
        return value

    def from_main(self, function: Any) -> Any:
        return function()

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def any(self, flag: bool) -> bool:
        return flag

    def for_another_thread(self) -> World:
        return self


@contextmanager
def joined(rank: int, size: int) -> Iterator[None]:
    if size == 1:
        yield
        return
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()


class _Work(dist.Work):
    """Like NCCL's, it keeps its tensors until it is waited for or over, and blocks no host."""

    def __init__(self, gpu: "Gpu", end: float, tensors: list[Tensor]) -> None:
        super().__init__()
        self._gpu, self._end, self._tensors = gpu, end, tensors
        gpu.requests.append(self)  # C++ does not keep the Python half alive.
        gpu.holding = [work for work in gpu.holding if work._still_holds()] + [self]

    def _still_holds(self) -> bool:
        if self._end <= self._gpu.timeline.host:
            self._tensors = []
        return bool(self._tensors)

    def wait(self, timeout: Any = None) -> bool:
        self._gpu.timeline.current.wait_until(self._end)
        self._tensors = []
        return True


def run_collective(gpu: "Gpu", func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, schema = func.overloadpacket.__name__, func._schema
    given = {a.name: a.default_value for a in schema.arguments} | kwargs
    given |= {a.name: value for a, value in zip(schema.arguments, args, strict=False)}
    group = dist.ProcessGroup.unbox(given["process_group"])
    ranks = tuple(dist.get_process_group_ranks(group))
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    is_async = given.get("async_op", True)
    end = 0.0
    if name != "barrier":
        for tensor in tensors:
            rules.require(isinstance(tensor, FakeTensor), f"NCCL's {name} was given a CPU tensor")
            rules.require(tensor.is_contiguous(), f"NCCL's {name} needs contiguous tensors")
        size, shares = _message(name, given, tensors, len(ranks))
        elements = None if shares and name.startswith("alltoall") else tensors[0].numel()
        record = Collective(name, group.group_name, ranks, tensors[0].dtype, elements)
        traffic = prices.traffic_of(name, size, gpu.world.rank, ranks, shares)
        end = gpu.communicate(record, tensors, *traffic, is_async=is_async)
        _follow_values(name, tensors, len(ranks))
    work = _Work(gpu, end, tensors if is_async else []).boxed()
    return work if len(schema.returns) == 1 else (args[0], work)


def _message(
    name: str, given: dict[str, Any], tensors: list[Tensor], ranks: int
) -> tuple[int, list[float]]:
    """Return its bytes, and the share of them that goes straight to each rank, if any does."""
    if name == "alltoall_base_":
        sent, received = given["input_split_sizes"], given["output_split_sizes"]
        for rows, tensor in ((sent, given["input"]), (received, given["output"])):
            fits = sum(rows) == len(tensor) if rows else len(tensor) % ranks == 0
            rules.require(fits, "an all-to-all's parts must add up to its tensor")
        rows = sent if sum(sent) >= sum(received) else received
        size = max(tensor.nbytes for tensor in tensors)
        return size, [part / sum(rows) for part in rows] if any(rows) else [1 / ranks] * ranks
    if name == "alltoall_":
        sizes = [tensor.nbytes for tensor in given["input_tensors"]]
        return sum(sizes), [size / max(sum(sizes), 1) for size in sizes]
    if name in ("send", "recv_"):
        peer = given["dst" if name == "send" else "src"]
        return tensors[0].nbytes, [float(rank == peer) for rank in range(ranks)]
    if name == "allgather_":
        return tensors[-1].nbytes * ranks, []
    return max(tensor.nbytes for tensor in tensors), []


def _follow_values(name: str, tensors: list[Tensor], ranks: int) -> None:
    result, source = tensors[0], tensors[-1]
    if not values.is_known(source):
        return
    known = values.read(source)
    if name == "allreduce_" and known.dtype != torch.bool:
        values.write(result, known * ranks)
    elif name == "_allgather_base_":
        values.write(result, known.flatten().repeat(ranks).view(result.shape))
    elif name == "alltoall_base_" and result.shape == source.shape:
        values.write(result, known)
