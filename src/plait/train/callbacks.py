"""The hooks of a training run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.train.session import Session


class Callback:
    """Override what you need. Each method runs on every rank; `session.is_main` picks one."""

    def on_train_begin(self, session: Session) -> None:
        """Once the weights are loaded."""

    def on_step(self, session: Session, metrics: dict[str, Any]) -> None:
        """After each update, with that step's own metrics."""

    def on_evaluate(self, session: Session, record: dict[str, Any]) -> None:
        """Before the record is logged. Fields added to it are logged too, and can pick the best."""

    def on_log(self, session: Session, record: dict[str, Any]) -> None:
        """With each line of logging.jsonl."""

    def on_save(self, session: Session, checkpoint: Path) -> None:
        """Once a checkpoint is whole. With `async_save`, ranks hear of it at different steps."""

    def on_train_end(self, session: Session) -> None:
        """After the last save, also of a run that was stopped."""


@dataclass(frozen=True)
class Hooks:
    callbacks: Sequence[Callback]
    session: Session

    def call(self, method: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, method)(self.session, *arguments)
