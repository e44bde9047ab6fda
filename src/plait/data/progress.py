"""Shows how far preparation is: a live line on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Report = Callable[[str], None]

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def reporting(title: str, show: bool) -> Iterator[Report]:
    console = Console(stderr=True, quiet=not show, markup=False, highlight=False)
    if show and console.is_terminal:
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False)
        with Progress(*columns, TimeElapsedColumn(), console=console, transient=True) as progress:
            task = progress.add_task(title, total=None)
            yield lambda status: progress.update(task, description=f"{title}: {status}")
        return

    last_line = time.monotonic()

    def report(status: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            console.print(f"{title}: {status}")
            last_line = time.monotonic()

    yield report
