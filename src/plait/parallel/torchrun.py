"""Life as one of torchrun's workers, where no single launcher sees every rank."""

import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from plait.errors import UserError
from plait.parallel import network
from plait.parallel.failure import Failure, exit_now
from plait.parallel.world import World, join_world, leave_world

T = TypeVar("T")

_GOODBYE_TAG = 1
_runs = itertools.count()


def run_as_worker(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(world, *arguments)`. Any rank's failure ends this process."""
    shared, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a run and a restart, and so would their keys.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"plait/{attempt}/{next(_runs)}", shared)
    local_rank = int(os.environ["LOCAL_RANK"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    try:
        world = _join(store, rank, size, local_rank, local_size)
        watcher = threading.Thread(target=_watch_neighbour, args=(world, store), daemon=True)
        watcher.start()
        result = function(world, *arguments)
        world.barrier()
        dist.send(torch.zeros(1), (rank + 1) % size, world.control, _GOODBYE_TAG)
        watcher.join()
        leave_world(world)
    except Exception as error:
        failure = Failure.of(error, rank)
        if failure.may_be_echo:
            time.sleep(3)
        _fail(store, failure)
    return result


def _join(store: dist.Store, rank: int, size: int, local_rank: int, local_size: int) -> World:
    if size == local_size:
        return join_world(store, rank, size, local_rank, local_size)
    network.choose_interface(store, rank, size)
    try:
        return join_world(store, rank, size, local_rank, local_size)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        interface = os.environ["GLOO_SOCKET_IFNAME"]
        raise UserError(
            f"Rank {rank} could not reach the other ranks on the interface {interface}: {error}\n"
            f"{network.REMEDY}"
        ) from None


def _watch_neighbour(world: World, store: dist.Store) -> None:
    """Exit when the previous rank does, so that one death goes round the ring at once.

    NCCL would leave the other machines waiting until its timeout.
    """
    neighbour = (world.rank - 1) % world.size
    try:
        dist.recv(torch.zeros(1), neighbour, world.control, _GOODBYE_TAG)
    except RuntimeError:
        _fail(store, Failure(f"Rank {neighbour} died without a message: killed, or out of memory?"))


def _fail(store: dist.Store, failure: Failure) -> NoReturn:
    """The first rank to fail shows its cause. All exit with that rank's code."""
    code = failure.exit_code
    try:
        if store.add("failures", 1) == 1:
            print(f"plait: error: {failure.message}", file=sys.stderr, flush=True)
            store.set("exit_code", str(code))
            time.sleep(1)  # the store may go down with this machine's torchrun
        else:
            code = int(store.get("exit_code"))
    except RuntimeError:
        if os.environ["LOCAL_RANK"] == "0":
            print("plait: error: Lost the machine that runs rank 0.", file=sys.stderr)
    exit_now(code)
