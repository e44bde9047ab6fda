"""Saves a run, in the foreground or while it goes on."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from plait.checkpoint.pieces import Piece
from plait.errors import PlaitError
from plait.train.engine import Engine
from plait.train.state import RunState
from plait.train.writing import Snapshot, Writer


class Saver:
    """At most one save is under way. An error in the background is raised by `collect`."""

    def __init__(self, writer: Writer, latest: Path | None) -> None:
        if writer.config.async_save:
            writer = replace(writer, world=writer.world.for_another_thread())
        self.latest = latest
        self._longest_seconds = 0.0
        self._writer = writer
        self._pending: Future[Path] | None = None

    def start(
        self, engine: Engine, state: RunState, *, with_optimizer: bool, in_background: bool
    ) -> None:
        assert self._pending is None, "the last save has not been collected"
        snapshot = Snapshot([], [], state.model_copy(deep=True))
        snapshot.state.has_optimizer = with_optimizer
        for name, shard, value in engine.changing_state():
            is_weight = value is shard.value
            if shard.owned and (is_weight or with_optimizer):
                tensor = _copy_to_host(value.detach()) if in_background else value.detach()
                pieces = snapshot.weights if is_weight else snapshot.optimizer
                pieces.append(Piece(name, shard.box, tensor))

        future: Future[Path] = Future()
        if in_background:
            arguments = (snapshot, future, _copies_arrival(engine.mesh.device))
            # Not an executor, whose threads would keep an interrupted process alive.
            threading.Thread(target=self._write, args=arguments, daemon=True).start()
        else:
            self._write(snapshot, future)
        self._pending = future

    def collect(self, *, wait: bool) -> Path | None:
        """The checkpoint that has been finished since the last call, if any."""
        if self._pending is None or not (wait or self._pending.done()):
            return None
        pending, self._pending = self._pending, None
        try:
            return pending.result()
        except PlaitError as error:
            if self.latest is not None:
                error.args = (f"{error} The same command then continues from {self.latest}.",)
            raise

    def seconds_needed(self) -> float:
        """To finish any save that is under way and make another, by the slowest so far."""
        return self._longest_seconds * (1 if self._pending is None else 2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A run that fails still finishes the save that it had begun."""
        if self._pending is not None and isinstance(error, Exception):
            self._pending.exception()

    def _write(
        self,
        snapshot: Snapshot,
        future: Future[Path],
        wait_for_copies: Callable[[], None] | None = None,
    ) -> None:
        began = time.perf_counter()
        try:
            if wait_for_copies is not None:
                wait_for_copies()
            self.latest = self._writer.write(snapshot)
            self._writer.follow_up(self.latest, snapshot.state)
        except Exception as error:
            future.set_exception(error)
        else:
            self._longest_seconds = max(self._longest_seconds, time.perf_counter() - began)
            future.set_result(self.latest)


def _copy_to_host(tensor: Tensor) -> Tensor:
    """A GPU's copy is queued on the compute stream, so it ends before the next step begins."""
    if not tensor.is_cuda:
        return tensor.clone()
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def _copies_arrival(device: torch.device) -> Callable[[], None] | None:
    """A call with which another thread waits for the copies that have been queued so far."""
    if device.type != "cuda":
        return None
    copied = torch.cuda.Event(blocking=True)  # The thread then sleeps, and does not spin.
    copied.record()

    def wait() -> None:
        torch.cuda.set_device(device)  # A new thread would otherwise take memory on GPU 0.
        copied.synchronize()

    return wait
