"""One rank's error, in a form that can be shown once for the whole run."""

import os
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from plait.errors import PlaitError, UserError

_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    message: str
    exit_code: int = 1
    may_be_echo: bool = False  # a broken connection usually follows another rank's failure

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        cause: BaseException | None = error
        while cause is not None:  # torch's pipeline wraps what a stage raises
            if isinstance(cause, PlaitError):
                return cls(str(cause), cause.exit_code)
            cause = cause.__cause__
        trace = "".join(traceback.format_exception(error)).rstrip()
        is_echo = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(trace))
        return cls(f"Rank {rank} failed.\n{trace}", may_be_echo=is_echo)

    def as_error(self) -> PlaitError:
        return (UserError if self.exit_code == UserError.exit_code else PlaitError)(self.message)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def exit_now(code: int) -> NoReturn:
    """Skip the interpreter's clean-up, which can wait for ever on a collective."""
    flush_output()
    os._exit(code)
