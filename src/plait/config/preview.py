"""The settings of `plait data`: those of a training run, so that one config serves both."""

from typing import Self

from pydantic import model_validator

from plait.config.base import PathText, Settings, setting
from plait.config.commands import Config


class PreviewSettings(Settings):
    topic = "preview"

    examples: int = setting(2, "examples to show in full from each data set", ge=0)
    output_prefix: PathText | None = setting(
        None, "also write the training rows to PREFIX.bin and PREFIX.idx, for Megatron"
    )


class PreviewConfig(PreviewSettings, Config):
    @model_validator(mode="after")
    def _check_output(self) -> Self:
        if self.output_prefix is not None and self.streaming:
            raise ValueError("--output_prefix needs every row: leave out --streaming.")
        if self.output_prefix is not None and self.task != "causal_lm":
            raise ValueError(
                f"--output_prefix writes plain token streams, not rows for {self.task}."
            )
        return self
