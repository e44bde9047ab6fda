"""The console: a short summary, then a progress bar, or plain lines when piped."""

import datetime
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from rich import progress
from rich.console import Console

from plait.checkpoint.source import ModelSource
from plait.data import Data
from plait.models.blueprint import SCORE
from plait.terminal import open_console
from plait.train.metrics import Record
from plait.train.placement import Placement
from plait.train.reporters.reporter import Reporter, StepReport


def show_summary(
    name: str,
    source: ModelSource,
    placement: Placement,
    device: torch.device,
    dtype: torch.dtype,
    data: Data,
    notes: Sequence[str],
) -> None:
    console = open_console()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    layout = f"{placement.layout}, {hardware}, {str(dtype).removeprefix('torch.')}"
    if len(placement.stages) > 1:
        layout += f"; layers by stage: {' '.join(str(len(s.layers)) for s in placement.stages)}"
    for label, lines in (("model", _describe(name, source)), ("layout", [layout]), ("run", notes)):
        for number, line in enumerate(lines):
            console.print(f"{'' if number else label:<8}{line}")
    for item in data.summary():
        console.print(item)


def _describe(name: str, source: ModelSource) -> Iterable[str]:
    blueprint = source.blueprint
    sizes = {parameter: math.prod(shape) for parameter, shape in blueprint.shapes.items()}
    line = f"{name}: {blueprint.family.model_type}, {_count(sum(sizes.values()))} parameters"
    if blueprint.lora is not None:
        adapter = _count(sum(map(sizes.__getitem__, blueprint.trained)))
        line += f", {adapter} of them in a LoRA adapter of rank {blueprint.lora.rank}"
    yield line
    if source.base is None:
        yield "starting from RANDOM weights"
    if blueprint.spec.head == "scores":
        is_new = source.base is None or SCORE not in source.base
        kind = source.config.get("problem_type") or "scoring"
        age = "new " if is_new and source.adapter is None else ""
        yield f"a {age}head of {blueprint.spec.scores} for {kind.replace('_', ' ')}"
    if new := source.new_heads:
        yield f"MTP heads that start from random weights: {', '.join(map(str, new))}"
    if unused := source.unused_tensors:
        yield f"{len(unused)} unused tensors, such as {unused[0]}, are kept for the export"


def _count(number: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.1f}{unit}"
    return str(number)


def console_reporter(step: int, total_steps: int | None) -> Reporter:
    console = open_console()
    kind = _Bar if console.is_terminal and not console.is_dumb_terminal else _Lines
    return kind(console, step, total_steps)


def _number(value: float | None, style: str) -> str:
    return "nan" if value is None else format(value, style)


class _Events(Reporter):
    """What gets a line of its own either way."""

    def __init__(self, console: Console, step: int, total_steps: int | None) -> None:
        self._console, self._total_steps = console, total_steps
        self._skipped = 0

    def on_step(self, report: StepReport) -> None:
        if report.was_skipped:
            self._console.print(f"step {report.step} skipped: its gradients are not finite")

    def on_log(self, record: Record) -> None:
        losses = [
            f"{name} {_number(record[name], '.4f')}"
            for name in record
            if name.startswith("eval_") and name != "eval_targets"
        ]
        if losses:
            self._console.print("  ".join([f"step {record['step']}", *losses]))
        self._skipped = int(record.get("skipped_steps") or self._skipped)

    def on_save(self, checkpoint: Path) -> None:
        self._console.print(f"saved {checkpoint}")

    def close(self) -> None:
        if self._skipped:
            self._console.print(f"{self._skipped} steps in all were skipped")


class _Lines(_Events):
    def on_log(self, record: Record) -> None:
        super().on_log(record)
        if "loss" not in record:
            return
        step, total = record["step"] or 0, self._total_steps
        fields = [
            f"step {step}/{total}" if total else f"step {step}",
            f"loss {_number(record['loss'], '.4f')}",
            f"grad_norm {_number(record['grad_norm'], '.3g')}",
            f"lr {record['learning_rate']:.3g}",
            f"{record['tokens_per_second']:,.0f} tokens/s",
            f"{record['tflops']:.3g} TFLOP/s ({record['mfu']:.0%})",
            f"{record['peak_memory_gib']:.2f} GiB",
        ]
        if total:
            seconds = round((total - step) * (record["step_time"] or 0))
            fields.append(f"{datetime.timedelta(seconds=seconds)} left")
        self._console.print("  ".join(fields))


class _Bar(_Events):
    def __init__(self, console: Console, step: int, total_steps: int | None) -> None:
        super().__init__(console, step, total_steps)
        self._progress = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            speed_estimate_period=3600,  # the default is shorter than some steps
        )
        self._task = self._progress.add_task("starting", total=total_steps, completed=step)
        self._progress.start()

    def on_step(self, report: StepReport) -> None:
        super().on_step(report)
        status = (
            f"loss {report.loss:.4f}  {report.tokens_per_second:,.0f} tokens/s  "
            f"{report.peak_memory_gib:.2f} GiB"
        )
        self._progress.update(self._task, completed=report.step, description=status)

    def close(self) -> None:
        self._progress.stop()
        super().close()
