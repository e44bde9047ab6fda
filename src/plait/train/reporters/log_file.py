"""logging.jsonl, and the loss plot that is drawn from it."""

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from plait.train.metrics import Record
from plait.train.reporters.reporter import Reporter


class LogFile(Reporter):
    def __init__(self, output_dir: Path, step: int) -> None:
        """Lines after `step` are dropped, since those steps are about to be taken again."""
        self._path = output_dir / "logging.jsonl"
        if self._path.exists():
            kept = [record for record in self._read() if (record["step"] or 0) <= step]
            draft = self._path.with_name(".logging.jsonl.partial")
            draft.write_text("".join(map(_line, kept)), encoding="utf-8")
            draft.replace(self._path)
        self._file = self._path.open("a", encoding="utf-8")

    def on_log(self, record: Record) -> None:
        self._file.write(_line(record))
        self._file.flush()

    def close(self) -> None:
        self._file.close()
        if find_spec("matplotlib") is not None and (records := self._read()):
            _plot_loss(records, self._path.with_name("loss.png"))

    def _read(self) -> list[Record]:
        records = []
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError):  # a killed run may leave half a line
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict) and "step" in record]


def _line(record: Record) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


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
