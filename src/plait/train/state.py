"""What a checkpoint records besides tensors, and whether a run may continue from it."""

import datetime
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from plait.checkpoint import folders
from plait.config import Config
from plait.config.base import spell
from plait.errors import UserError
from plait.optim.optimizer import Counters
from plait.optim.schedule import Schedule
from plait.train.best import Best
from plait.train.metrics import Window


class Identity(BaseModel):
    """Two runs with equal identities take the same steps."""

    settings: dict[str, Any]
    model: str
    data: str
    schedule: dict[str, Any]

    @classmethod
    def of(cls, config: Config, model: str, data: str, schedule: Schedule) -> "Identity":
        settings = config.run_definition()
        return cls(settings=settings, model=model, data=data, schedule=asdict(schedule))

    def differences_from(self, earlier: "Identity") -> list[str]:
        # A flag that is newer than the checkpoint had its default then.
        before = Config.model_construct(model="").run_definition() | earlier.settings
        if self.data == earlier.data:  # it covers the length, be that given or the default
            before["max_length"] = self.settings["max_length"]
        changes = [
            f"--{name} was {spell(before[name])}, and is now {spell(value)}"
            for name, value in self.settings.items()
            if value != before[name]
        ]
        if self.model != earlier.model:
            changes.append("--model or --adapters holds other weights or another config")
        if changes:  # which may well explain the rest
            return changes
        if self.data != earlier.data:
            changes.append("--dataset holds other rows, or the tokenizer or template has changed")
        elif self.schedule != earlier.schedule:
            changes.append(
                "--train_iters or --num_train_epochs has changed, and with it the learning-rate "
                "schedule"
            )
        return changes


class RunState(BaseModel):
    """The same on every rank, and free of the layout."""

    identity: Identity | None = None
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    # Some chat templates print the date, which must not change within a run.
    started: datetime.date = Field(default_factory=datetime.date.today)
    step: int = 0
    epoch: float = 0.0
    cursor: dict[str, Any] | None = None
    counters: Counters = Field(default_factory=Counters)
    window: Window = Field(default_factory=Window)
    best: Best = Field(default_factory=Best)
    is_complete: bool = False  # for scripts that submit a job again
    has_optimizer: bool = True
    optimizer_start: int = 0  # the updates that came before the optimizer's present state
    origin: str | None = None  # the --resume_from_checkpoint that led here


def load_state(checkpoint: Path) -> RunState:
    try:
        return RunState.model_validate(folders.read_state(checkpoint))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{checkpoint}: the resume state is damaged at {problem['loc'][0]}: {problem['msg']}."
        ) from None


def check_same_run(state: RunState, identity: Identity, checkpoint: Path) -> None:
    assert state.identity is not None
    if changes := identity.differences_from(state.identity):
        raise UserError(
            "\n".join(
                [
                    f"This run would continue from {checkpoint}, but it is not the same run:",
                    *(f"  {change}" for change in changes),
                    "Restore that, or start a new run in another --output_dir. To start it from "
                    f"these weights, give --model {checkpoint}.",
                ]
            )
        )
