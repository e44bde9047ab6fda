"""logging.jsonl, and the loss plot that is drawn from it."""

import json
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from plait.checkpoint.files import replace_file
from plait.drafts import writing
from plait.train.metrics import Record
from plait.train.reporters.reporter import Reporter


class LogFile(Reporter):
    def __init__(self, output_dir: Path, step: int) -> None:
        """Lines after `step` are dropped, since those steps are about to be taken again."""
        self._path = output_dir / "logging.jsonl"
        if self._path.exists():
            kept = [record for record in self._read() if (record["step"] or 0) <= step]
            replace_file(self._path, b"".join(map(_line, kept)))
        with writing(self._path):
            self._path.touch()

    def on_log(self, record: Record) -> None:
        with writing(self._path), self._path.open("ab") as file:
            file.write(_line(record))

    def on_save(self, checkpoint: Path) -> None:
        """The lines up to a checkpoint are never written again, so they must outlast a crash."""
        with writing(self._path), self._path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # a full disk has been reported already, or will be
            if find_spec("matplotlib") is not None and (records := self._read()):
                _plot_loss(records, self._path.with_name("loss.png"))

    def _read(self) -> list[Record]:
        records = []
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError):  # a killed run may leave half a line
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and "step" in record]


def _line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def _plot_loss(records: list[Record], path: Path) -> None:
    from matplotlib.figure import Figure  # needs no display, unlike pyplot
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, style in (("loss", "-"), ("eval_loss", "o-")):
        if points := [(r["step"], r[name]) for r in records if r.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), style, label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if axes.lines:
        axes.legend()
    figure.savefig(path, dpi=120)
