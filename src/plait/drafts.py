"""A folder is written under a hidden name and then renamed, so it appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import UserError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains the system's refusal to write."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space." if is_full else "Check the folder and its disk."
        raise UserError(f"{path} cannot be written: {error.strerror or error}. {remedy}") from None


def is_taken(target: Path) -> bool:
    return target.exists() and (target.is_file() or any(target.iterdir()))


def new_output_dir(given: str) -> Path:
    target = Path(given).resolve()
    if is_taken(target):
        raise UserError(f"--output_dir {given} is not empty. Choose a new folder.")
    return target


def draft_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def begin(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)


def publish(draft: Path, target: Path) -> None:
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    replaced = target.with_name(f".{target.name}.replaced")
    shutil.rmtree(replaced, ignore_errors=True)
    if target.exists():
        target.rename(replaced)
    draft.rename(target)
    _flush(target.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def recover(folder: Path, pattern: str) -> None:
    """Clear up after a writer that was killed."""
    for replaced in folder.glob(f".{pattern}.replaced"):
        target = folder / replaced.stem.removeprefix(".")
        if target.exists():
            shutil.rmtree(replaced, ignore_errors=True)
        else:
            replaced.rename(target)
    for draft in folder.glob(f".{pattern}.partial"):
        shutil.rmtree(draft, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
