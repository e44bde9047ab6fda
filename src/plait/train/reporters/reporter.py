"""What the loop tells those who show or record a run."""

from dataclasses import dataclass
from pathlib import Path

from plait.train.metrics import Record


@dataclass(frozen=True)
class StepReport:
    step: int
    loss: float
    tokens_per_second: float
    peak_memory_gib: float  # of the main rank
    was_skipped: bool


class Reporter:
    """Lives on the main rank. A subclass overrides what it needs."""

    def on_step(self, report: StepReport) -> None:
        pass

    def on_log(self, record: Record) -> None:
        pass

    def on_save(self, checkpoint: Path) -> None:
        pass

    def close(self) -> None:
        pass
