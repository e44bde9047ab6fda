"""Flags for the size of a step and the length of a run."""

from typing import Self

from pydantic import model_validator

from plait.config.base import Settings, setting


class BatchSettings(Settings):
    topic = "batches"

    global_batch_size: int = setting(16, "examples in a step, or packs with --packing true", ge=1)
    micro_batch_size: int | None = setting(
        None,
        "the most examples or packs in a forward pass; changes memory and speed only",
        ge=1,
        defines_run=False,
    )
    micro_batch_tokens: int | None = setting(
        None,
        "the most tokens in a rank's forward pass, unless one example is longer; with neither "
        "flag, training takes the fastest that fits, up to 768 on a CPU and 16384 on a GPU",
        ge=1,
        defines_run=False,
    )
    seed: int = setting(42, "fixes the data order, random weights and dropout", ge=0)


class DurationSettings(Settings):
    topic = "length of the run"

    # A resumed run may be longer, provided that its learning rates so far stay the same.
    train_iters: int | None = setting(None, "steps to train for", ge=1, defines_run=False)
    num_train_epochs: float | None = setting(
        None, "passes over the data; with neither flag, one", gt=0, defines_run=False
    )

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if self.train_iters is not None and self.num_train_epochs is not None:
            raise ValueError("Give --train_iters or --num_train_epochs, not both.")
        return self
