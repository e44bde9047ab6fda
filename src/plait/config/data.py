"""Flags that choose the data and how it becomes tokens."""

from typing import Literal

from plait.config.base import Settings, TextList, setting


class DataSettings(Settings):
    topic = "data"

    stage: Literal["sft", "pt"] = setting("sft", "sft learns answers; pt learns every token")
    # A resumed run compares the data's fingerprint, so that the files may move.
    dataset: TextList = setting([], "files to train on", defines_run=False)
    val_dataset: TextList = setting([], "files to evaluate on", defines_run=False)
    system: str | None = setting(None, "the system prompt for rows that have none")
    max_length: int | None = setting(None, "the most tokens in an example or pack", ge=2)
    packing: bool = setting(False, "fill each sample with examples up to --max_length")
