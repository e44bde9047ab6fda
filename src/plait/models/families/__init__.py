"""The model families, by the `model_type` in their config.json."""

from plait.errors import UserError
from plait.models.families.family import Family
from plait.models.families.gpt2 import GPT2
from plait.models.families.granite import GRANITE
from plait.models.families.llama import LLAMA
from plait.models.families.mistral import MISTRAL
from plait.models.families.qwen import QWEN2, QWEN3

__all__ = ["FAMILIES", "Family", "family_of"]

FAMILIES = {family.model_type: family for family in (GPT2, GRANITE, LLAMA, MISTRAL, QWEN2, QWEN3)}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise UserError(
            f"Plait cannot train models of type {model_type!r}. "
            f"It knows {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]
