"""All the ranks of a run, and the device of this one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from plait.errors import PlaitError, UserError
from plait.parallel.collectives import Group
from plait.parallel.failure import Failure
from plait.parallel.segments import use_expandable_segments

T = TypeVar("T")

# Ranks may wait this long for a download or a save. A dead rank is noticed in other ways.
_PATIENCE = timedelta(days=365)


class _SharedError(PlaitError):
    """Raised on every rank at once."""


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    control: dist.ProcessGroup | None = None  # on the host, and without a practical timeout
    local_size: int = 1  # ranks on this machine

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def group(self) -> Group:
        return Group(self.size, self.rank, dist.group.WORLD if self.size > 1 else None)

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.control)

    def broadcast(self, value: T) -> T:
        """The main rank's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.control)
        return values[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def from_main(self, function: Callable[[], T]) -> T:
        """What the function gives on the main rank, which alone calls it."""
        return self.broadcast(function() if self.is_main else cast(T, None))

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank. Cheap enough for every step."""
        count = torch.tensor([int(flag)])
        if self.size > 1:
            dist.all_reduce(count, group=self.control)
        return bool(count)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A barrier after the block, at which an error on any rank is raised on all.

        Within it, a collective must be another such block, or directly follow one.
        """
        failure = None
        try:
            yield
        except Exception as error:
            if self.size == 1 or isinstance(error, _SharedError):
                raise
            failure = Failure.of(error, self.rank)
        if first := next(filter(None, self.gather(failure)), None):
            shared = _SharedError(first.message)
            shared.exit_code = first.exit_code
            raise shared

    def for_another_thread(self) -> "World":
        """The same ranks, on connections of their own. All must call this together."""
        return self if self.size == 1 else replace(self, control=_control_group())

    @contextmanager
    def first_rank_first(self) -> Iterator[None]:
        """Each machine's first rank runs the block, then the others: for filling a cache."""
        if self.local_rank != 0:
            self.barrier()
        yield
        if self.local_rank == 0:
            self.barrier()
        self.barrier()


def choose_device(local_rank: int = 0, local_size: int = 1) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise UserError(
            f"{local_size} ranks were started on a machine with {torch.cuda.device_count()} GPUs. "
            "Start fewer, or set CUDA_VISIBLE_DEVICES= to run on the CPU."
        )
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    use_expandable_segments()
    return device


def join_world(store: dist.Store, rank: int, size: int, local_rank: int, local_size: int) -> World:
    device = choose_device(local_rank, local_size)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_size))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return World(device, rank, size, local_rank, _control_group(), local_size)


def _control_group() -> dist.ProcessGroup:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def leave_world(world: World) -> None:
    # A rank that closed its connections early would abort the others' last collective.
    world.barrier()
    dist.destroy_process_group()
