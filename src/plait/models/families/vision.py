"""What the vision-language families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plait.models.families.family import Family
from plait.models.spec import ModelSpec
from plait.models.vision.towers import VisionSpec


def with_vision(
    text: Family,
    model_type: str,
    architecture: str,
    text_module: str,
    tower: Callable[..., VisionSpec],
) -> Family:
    """A family whose language model is `text`'s, under `model.<text_module>`."""

    def translate(config: Any) -> ModelSpec:
        config.text_config.tie_word_embeddings = config.tie_word_embeddings
        return replace(text.translate(config.text_config), vision=tower(config))

    inner = f"model.{text_module}."
    return replace(
        text,
        model_type=model_type,
        architecture=architecture,
        translate=translate,
        outer_rows=tuple(replace(r, name=r.name.replace("model.", inner)) for r in text.outer_rows),
        layers_name=f"{text_module}.layers",
        file_renames=(),
    )


def with_mrope(spec: ModelSpec, config: Any, default_sections: tuple[int, int, int]) -> ModelSpec:
    assert spec.rotary is not None
    sections = tuple(config.rope_parameters.get("mrope_section", default_sections))
    return replace(spec, rotary=replace(spec.rotary, sections=sections))
