"""The model families, by the `model_type` in their config.json."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from plait.errors import UserError
from plait.models.families import (
    deepseek,
    glm,
    gpt2,
    granite,
    idefics,
    llama,
    mistral,
    qwen,
    qwen3_5,
    qwen_vl,
)
from plait.models.families.family import Family
from plait.models.names import Link

__all__ = ["FAMILIES", "Family", "family_of", "register_family"]

FAMILIES = {
    family.model_type: family
    for module in (deepseek, glm, gpt2, granite, idefics, llama, mistral, qwen, qwen3_5, qwen_vl)
    for family in vars(module).values()
    if isinstance(family, Family)
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"Plait cannot train models of type {model_type!r}. "
            f"It knows {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]


def register_family(
    model_type: str,
    *,
    like: str,
    config: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    names: Mapping[str, str] | None = None,
) -> None:
    """Teach Plait a model type that computes what a known one does.

    `config` turns its config.json into the known family's. `names` maps text in the known family's
    module names to its own.
    """
    known = family_of(like)
    if model_type in FAMILIES and FAMILIES[model_type].like is None:
        raise UserError(f"Plait has its own family {model_type}.")

    def renamed(name: str) -> str:
        for theirs, own in (names or {}).items():
            name = name.replace(theirs, own)
        return name

    def rows(links: tuple[Link, ...]) -> tuple[Link, ...]:
        return tuple(replace(link, name=renamed(link.name)) for link in links)

    FAMILIES[model_type] = replace(
        known,
        model_type=model_type,
        like=known.config_type,
        adapt_config=config,
        outer_rows=rows(known.outer_rows),
        layer_rows=rows(known.layer_rows),
        base_prefix=renamed(known.base_prefix),
        layers_name=renamed(known.layers_name),
    )
