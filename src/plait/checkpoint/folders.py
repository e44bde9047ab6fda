"""Checkpoint folders: where they are, and how one appears whole or not at all."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from plait import drafts
from plait.checkpoint.files import read_json, write_json
from plait.errors import PlaitError, UserError
from plait.parallel.world import World

FORMAT_VERSION = 1
RESUME_FOLDER = "resume"
_STATE_FILE = "state.json"


class NewerFormat(UserError):
    """Not to be taken for damage."""


def checkpoint_path(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def merged_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}-merged")


def list_checkpoints(output_dir: Path) -> list[Path]:
    """Oldest first."""
    paths = [p for p in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", p.name)]
    return sorted(paths, key=step_of)


def has_state(checkpoint: Path) -> bool:
    """Whether Plait wrote it, be it whole or not."""
    return (checkpoint / RESUME_FOLDER).is_dir()


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    write_json(checkpoint / RESUME_FOLDER / _STATE_FILE, {"format_version": FORMAT_VERSION} | state)


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = read_json(checkpoint / RESUME_FOLDER / _STATE_FILE)
    if isinstance(version := state.pop("format_version", None), int) and version > FORMAT_VERSION:
        raise NewerFormat(
            f"{checkpoint} has format version {version}, and this Plait reads {FORMAT_VERSION}. "
            "Upgrade Plait."
        )
    return state


@contextmanager
def writing_together(target: Path, world: World) -> Iterator[None]:
    """A stage of writing, which all ranks finish or all give up."""
    with world.together(), drafts.writing(target):
        yield


@contextmanager
def appearing_whole(target: Path, world: World) -> Iterator[Path]:
    """A hidden folder for every rank to write in, which then takes the target's place."""
    draft = drafts.draft_path(target)
    try:
        with writing_together(target, world):
            if world.is_main:
                drafts.begin(draft)
        with writing_together(target, world):
            yield draft
        with writing_together(target, world):
            if world.is_main:
                drafts.publish(draft, target)
    except Exception as error:
        if world.is_main:  # the disk may be full
            shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, PlaitError):  # all ranks have it, and the first to exit ends the rest
            world.barrier()
        raise
