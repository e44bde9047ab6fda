"""Runs a function on every rank: in this process, on local ranks, or under torchrun."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar, cast

from plait.errors import Interrupted, PlaitError, UserError
from plait.parallel.failure import Failure, exit_now, flush_output
from plait.parallel.signals import Signals

T = TypeVar("T")

# Imported once, by the process that ranks are forked from. It never touches a device or a thread.
_PRELOAD = ["plait.train.preload"]

# After an error that may only echo another rank's death, how long to wait for the real cause.
_ECHO_SECONDS = 2.0
_OUT_OF_MEMORY = (
    " The system does that when memory runs out. Try --recompute_granularity full, a lower "
    "--micro_batch_tokens or fewer ranks; `plait plan` lists the layouts that fit."
)


def started_by_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def count_ranks(nproc_per_node: int | None) -> int:
    """The size of the world that `run_on_ranks` will use."""
    if started_by_torchrun():
        return int(os.environ["WORLD_SIZE"])
    if os.environ.get("NNODES", "1") != "1":
        raise UserError("NNODES is set. For several nodes, start `torchrun ... -m plait` on each.")
    text = os.environ.get("NPROC_PER_NODE", "1")
    if nproc_per_node is None and not (text.isdecimal() and int(text) > 0):
        raise UserError(f"NPROC_PER_NODE is {text!r}: expected a number of ranks.")
    return nproc_per_node or int(text)


def run_on_ranks(function: Callable[..., T], nproc_per_node: int | None, *arguments: Any) -> T:
    """Call `function(world, *arguments)` on each rank. Local ranks give rank 0's result."""
    size = count_ranks(nproc_per_node)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    if started_by_torchrun():
        from plait.parallel.torchrun import run_as_worker

        return run_as_worker(function, *arguments)
    if size > 1:
        return start_ranks(function, size, *arguments)[0]
    from plait.parallel.world import World, choose_device

    return function(World(choose_device()), *arguments)


def start_ranks(function: Callable[..., T], size: int, *arguments: Any) -> list[T]:
    """Every local rank's result. The first failure ends them all, and is raised here."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    processes: list[BaseProcess] = []
    readers: list[Connection] = []
    with tempfile.TemporaryDirectory(prefix="plait-") as folder:
        try:
            for rank in range(size):
                reader, writer = context.Pipe(duplex=False)
                place = (rank, size, Path(folder) / "store", dict(os.environ), writer)
                process = context.Process(target=_rank_main, args=(*place, function, arguments))
                process.start()
                writer.close()
                processes.append(process)
                readers.append(reader)
            return _supervise(processes, readers)
        finally:
            for started in processes:
                started.kill()
            for started in processes:
                started.join()


def _supervise(processes: Sequence[BaseProcess], readers: Sequence[Connection]) -> list[Any]:
    """Ranks that are training stop in their own time. Others just die of a signal."""

    def pass_on(number: int) -> None:
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(cast(int, process.pid), number)

    with Signals(pass_on).caught() as signals:
        try:
            return _collect(processes, readers)
        except _Death:
            if signals.first is None:
                raise
            raise Interrupted(signals.first) from None


class _Death(PlaitError):
    """A rank ended without a word."""


def _collect(processes: Sequence[BaseProcess], readers: Sequence[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    waiting = {reader: rank for rank, reader in enumerate(readers)}
    echo: Failure | None = None
    deadline = None
    while waiting:
        timeout = None if deadline is None else max(0.0, deadline - time.monotonic())
        ready = wait(list(waiting), timeout)
        if not ready:
            break
        for reader in [reader for reader in waiting if reader in ready]:
            rank = waiting.pop(reader)
            try:
                outcome = pickle.loads(reader.recv_bytes())
            except EOFError:
                raise _Death(_describe_death(rank, processes[rank])) from None
            if not isinstance(outcome, Failure):
                results[rank] = outcome
            elif not outcome.may_be_echo:
                raise outcome.as_error()
            elif echo is None:
                echo, deadline = outcome, time.monotonic() + _ECHO_SECONDS
    if echo is not None:
        raise echo.as_error()
    return [results[rank] for rank in sorted(results)]


def _describe_death(rank: int, process: BaseProcess) -> str:
    process.join()
    code = process.exitcode or 0
    if code >= 0:
        return f"Rank {rank} exited with code {code} before the run was over."
    hint = _OUT_OF_MEMORY if -code == signal.SIGKILL else ""
    return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"


def _rank_main(
    rank: int,
    size: int,
    store_path: Path,
    environment: dict[str, str],
    writer: Connection,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
) -> None:
    # A forked rank has the environment of the first launch, which may since have changed.
    os.environ.clear()
    os.environ.update(environment)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from each rank
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    try:
        import torch.distributed as dist

        from plait.parallel.world import join_world, leave_world

        world = join_world(dist.FileStore(str(store_path), size), rank, size, rank, size)
        outcome = pickle.dumps(function(world, *arguments))
        leave_world(world)
    except Exception as error:
        outcome = pickle.dumps(Failure.of(error, rank))
    flush_output()
    writer.send_bytes(outcome)
    exit_now(0)


def _die_with_parent(parent: int) -> None:
    """A killed torchrun would leave its workers training, and holding the output folder."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
