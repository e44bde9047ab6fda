"""Printing that no terminal or pipe can make fail."""

import io
import os

from rich.console import Console, RenderableType


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` in `plait sft | tee`, and the run has yet to save."""
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


def open_console(stderr: bool = False) -> Console:
    console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=stderr)
    if isinstance(console.file, io.TextIOWrapper) and console.file.errors == "strict":
        console.file.reconfigure(errors="backslashreplace")  # data may hold any character
    return console


def note(message: str) -> None:
    open_console(stderr=True).print(f"note: {message}")


def say(*lines: RenderableType) -> None:
    open_console().print(*lines, sep="\n")
