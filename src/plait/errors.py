"""Errors that are shown as a short message, without a traceback."""

import difflib
from collections.abc import Iterable


class PlaitError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class UserError(PlaitError):
    """A bad flag, file or combination. The message names the cause and the remedy."""

    exit_code = 2


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {prefix}{close[0]}?" if close else ""
