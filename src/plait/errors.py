"""Errors that are shown as a short message, without a traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class PlaitError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class UserError(PlaitError):
    """A bad flag, file or combination. The message names the cause and the remedy."""

    exit_code = 2


class Stopped(SystemExit):
    """A run saved and stopped before its end. Uncaught, it ends a script as it would `plait`."""

    def __init__(self, code: int, checkpoint: Path) -> None:
        super().__init__(code, checkpoint)
        self.code: int = code
        self.checkpoint = checkpoint


class Interrupted(KeyboardInterrupt):
    """A signal ended the work at once."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number  # as shells report it


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
