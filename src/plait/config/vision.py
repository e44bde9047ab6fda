"""Flags for images, and for what of a vision-language model is trained."""

from collections.abc import Iterator

from plait.config.base import PathText, Settings, setting


class MediaSettings(Settings):
    topic = "images and videos"

    max_pixels: int | None = setting(
        None, "shrink each image or frame to this area; unset, as the model's processor does", ge=1
    )
    vision_root: PathText | None = setting(
        None,
        "the folder that image paths start from and must stay in; unset, they start beside the "
        "data file",
        defines_run=False,  # the images' contents do
    )


class VisionTuningSettings(Settings):
    topic = "training the vision tower"

    freeze_vit: bool | None = setting(
        None, "leave the tower as it is; unset, true unless --tuner_type is lora_llm"
    )
    freeze_aligner: bool | None = setting(
        None, "likewise the layers between the tower and the language model"
    )
    vit_lr: float | None = setting(None, "--lr for the tower; --min_lr scales with it", ge=0)
    aligner_lr: float | None = setting(None, "--lr for the aligner", ge=0)
    vit_gradient_checkpointing: bool = setting(
        False, "recompute the tower's layers in the backward pass", defines_run=False
    )

    def freezes(self, component: str) -> bool:
        """`component` is llm, vit or aligner."""
        given = getattr(self, f"freeze_{component}")
        return getattr(self, "tuner_type", None) != "lora_llm" if given is None else bool(given)

    def notices(self) -> Iterator[str]:
        yield from super().notices()
        for flag, is_given, component in (
            ("vit_lr", self.vit_lr is not None, "vit"),
            ("vit_gradient_checkpointing", self.vit_gradient_checkpointing, "vit"),
            ("aligner_lr", self.aligner_lr is not None, "aligner"),
        ):
            if is_given and self.freezes(component):
                yield f"--{flag} has no effect without --freeze_{component} false."
