"""Flags for what a run writes, and when. None of them changes the result."""

from functools import partial
from typing import Annotated, Literal

from plait.config.base import OneOrMore, PathText, Settings, setting

_output = partial(setting, defines_run=False)


class OutputSettings(Settings):
    topic = "output"

    output_dir: PathText = _output("output", "where logs and checkpoints go")
    logging_steps: int = _output(5, "log every this many steps, and the first and last", ge=1)
    save_steps: int = _output(500, "save every this many steps, and at the end", ge=1)
    eval_steps: int | None = _output(
        None, "evaluate every this many steps, and at the end; unset, --save_steps", ge=1
    )
    merge_lora: bool = _output(
        False, "also write each checkpoint merged into its base model", needs=("tuner_type", "lora")
    )
    resume_from_checkpoint: PathText | None = _output(
        None, "continue from this checkpoint; unset, from the last one in --output_dir"
    )
    report_to: Annotated[list[Literal["tensorboard", "wandb", "none"]], OneOrMore] = _output(
        [], "where metrics go besides logging.jsonl"
    )
    wandb_project: str = _output("plait", "the Weights & Biases project")
    wandb_exp_name: str | None = _output(None, "the run's name there; unset, --output_dir's")
