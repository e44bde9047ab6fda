"""The model families, by the `model_type` in their config.json."""

from plait.errors import UserError
from plait.models.families import deepseek, glm, gpt2, granite, llama, mistral, qwen
from plait.models.families.family import Family

__all__ = ["FAMILIES", "Family", "family_of"]

FAMILIES = {
    family.model_type: family
    for module in (deepseek, glm, gpt2, granite, llama, mistral, qwen)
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
