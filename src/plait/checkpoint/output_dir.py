"""Housekeeping in a run's folder: one writer at a time, and which checkpoints stay."""

import itertools
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from plait.checkpoint import folders
from plait.drafts import draft_path, recover, writing
from plait.errors import UserError

_LOCK_SECONDS = 1  # the ranks of a killed launcher take a moment to follow it


@contextmanager
def claim(output_dir: Path) -> Iterator[None]:
    """The lock dies with its process, so a killed run never blocks the next."""
    lock = filelock.FileLock(output_dir / ".lock")
    with writing(output_dir):
        output_dir.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout:
            raise UserError(
                f"Another run is writing to {output_dir}. Stop it, or choose another --output_dir."
            ) from None
    try:
        with writing(output_dir):
            recover(output_dir, "checkpoint-*")
        yield
    finally:
        lock.release()


def set_aside(checkpoint: Path) -> Path:
    """Gives a damaged checkpoint a name that nothing resumes from, overwrites or deletes."""
    suffixes = (f".damaged-{n}" if n > 1 else ".damaged" for n in itertools.count(1))
    suffix = next(s for s in suffixes if not checkpoint.with_suffix(s).exists())
    with writing(checkpoint):
        return checkpoint.rename(checkpoint.with_suffix(suffix))


def prune(latest: Path, limit: int, protected: Collection[Path]) -> None:
    """Delete the oldest checkpoints, until `limit` are left or only the protected and `latest`.

    Later ones, which a run that went back has yet to reach, neither count nor go.
    """
    older = [
        path
        for path in folders.list_checkpoints(latest.parent)
        if folders.step_of(path) < folders.step_of(latest) and folders.has_state(path)
    ]
    kept = {path.resolve() for path in protected}
    surplus = max(0, len(older) + 1 - limit)
    for checkpoint in [path for path in older if path.resolve() not in kept][:surplus]:
        for folder in (folders.merged_path(checkpoint), checkpoint):
            with writing(folder):
                if folder.is_symlink():
                    folder.unlink()
                elif folder.exists():  # hidden first, so that a kill leaves no part of it in view
                    shutil.rmtree(folder.rename(draft_path(folder)), ignore_errors=True)
