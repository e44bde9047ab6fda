"""The settings of each command, put together from the groups."""

from typing import Any, Literal, Self

from pydantic import model_validator

from plait.config.base import Settings, TextList, setting
from plait.config.data import DataSettings
from plait.config.experts import ExpertSettings, MtpSettings, MtpTrainingSettings
from plait.config.export import ExportSettings
from plait.config.layout import LayoutSettings
from plait.config.model import ModelSettings, TuningSettings
from plait.config.optimizer import OptimizerSettings
from plait.config.output import OutputSettings
from plait.config.speed import KernelSettings, SpeedSettings
from plait.config.steps import BatchSettings, DurationSettings
from plait.config.task import TaskSettings
from plait.config.vision import MediaSettings, VisionTuningSettings


class Config(
    ModelSettings,
    DataSettings,
    MediaSettings,
    TaskSettings,
    BatchSettings,
    DurationSettings,
    TuningSettings,
    VisionTuningSettings,
    OptimizerSettings,
    ExpertSettings,
    MtpSettings,
    MtpTrainingSettings,
    LayoutSettings,
    KernelSettings,
    SpeedSettings,
    OutputSettings,
):
    """The settings of a training run. Each field is the flag of the same name."""

    @property
    def peak_lr(self) -> float:
        if self.lr is not None:
            return self.lr
        return 1e-5 if self.tuner_type == "full" else 1e-4

    @property
    def decoupled_floor(self) -> float:
        return self.min_lr if self.decoupled_min_lr is None else self.decoupled_min_lr

    @model_validator(mode="after")
    def _check_learning_rates(self) -> Self:
        if self.min_lr > self.peak_lr:
            raise ValueError(f"--min_lr {self.min_lr} is above --lr {self.peak_lr}.")
        if self.decoupled_lr is not None and self.decoupled_floor > self.decoupled_lr:
            raise ValueError(
                f"--decoupled_lr {self.decoupled_lr} is below its minimum, {self.decoupled_floor}: "
                "set --decoupled_min_lr."
            )
        return self

    def run_definition(self) -> dict[str, Any]:
        frozen = {f"freeze_{part}": self.freezes(part) for part in ("vit", "aligner")}
        return super().run_definition() | {"lr": self.peak_lr} | frozen


class EvalConfig(
    ModelSettings,
    DataSettings,
    MediaSettings,
    TaskSettings,
    BatchSettings,
    MtpSettings,
    LayoutSettings,
    KernelSettings,
):
    """The settings of `plait eval`."""


class VerifySettings(Settings):
    topic = "verification"

    tiny: bool = setting(False, "shrink the model, keeping its structure, with random weights")
    verify_steps: int = setting(3, "steps to compare", ge=1)
    all_tensors: bool = setting(False, "list every tensor's difference, not only the largest")
    tolerance: float | None = setting(
        None, "the largest relative difference that passes; unset, by dtype", gt=0
    )


class VerifyConfig(VerifySettings, Config):
    """The settings of `plait verify`."""


class PlanSettings(Settings):
    topic = "planning"

    gpus: int | None = setting(
        None, "GPUs to plan for, of 80 GiB unless --gpu_memory says; unset, this machine", ge=1
    )
    gpus_per_node: int = setting(8, "GPUs that share a fast link", ge=1)
    top: int = setting(5, "layouts to show", ge=1)


class PlanConfig(PlanSettings, Config):
    """The settings of `plait plan`."""


class ChatSettings(Settings):
    topic = "chat"

    prompt: list[str] = setting([], "answer each of these on its own, and exit")
    images: TextList = setting([], "image files to show with each prompt, or the first message")
    system: str | None = setting(None, "the system prompt; unset, the one used in training")
    stage: Literal["sft", "pt"] = setting("sft", "pt continues the text, with no chat template")
    max_new_tokens: int = setting(512, "the most tokens in an answer", ge=1)
    temperature: float = setting(0.0, "0 always takes the likeliest token", ge=0)
    top_p: float = setting(1.0, "sample among the likeliest tokens with this mass", gt=0, le=1)
    seed: int = setting(42, "fixes the sampling", ge=0)


class ChatConfig(ModelSettings, ChatSettings, MediaSettings, KernelSettings):
    """The settings of `plait chat`."""


class ExportConfig(ModelSettings, ExportSettings):
    """The settings of `plait export`."""
