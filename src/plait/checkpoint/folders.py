"""Checkpoint folders: where they are, and how one appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait.checkpoint.files import read_json, write_json
from plait.errors import UserError
from plait.parallel.world import World

FORMAT_VERSION = 1
RESUME_FOLDER = "resume"
_STATE_FILE = "state.json"


def checkpoint_path(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def merged_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}-merged")


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    paths = [p for p in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)]
    return sorted(paths, key=lambda path: int(path.name.rpartition("-")[2]))


def has_state(checkpoint: Path) -> bool:
    return (checkpoint / RESUME_FOLDER / _STATE_FILE).exists()


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    write_json(checkpoint / RESUME_FOLDER / _STATE_FILE, {"format_version": FORMAT_VERSION} | state)


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = read_json(checkpoint / RESUME_FOLDER / _STATE_FILE)
    if (version := state.pop("format_version", None)) != FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {version}, and this Plait reads {FORMAT_VERSION}. "
            "Upgrade Plait."
        )
    return state


@contextmanager
def appearing_whole(target: Path, world: World) -> Iterator[Path]:
    """A hidden folder for every rank to write in, which then takes the target's place."""
    draft = target.with_name(f".{target.name}.partial")
    if world.is_main:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    world.barrier()
    yield draft
    world.barrier()
    if world.is_main:
        for path in (*draft.rglob("*"), draft):
            _flush(path)
        replaced = target.with_name(f".{target.name}.replaced")
        shutil.rmtree(replaced, ignore_errors=True)
        if target.exists():
            target.rename(replaced)
        draft.rename(target)
        _flush(target.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    world.barrier()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
