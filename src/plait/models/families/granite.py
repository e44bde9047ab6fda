"""Granite: Llama with four fixed multipliers."""

from dataclasses import replace
from typing import Any

from plait.models.families import llama
from plait.models.families.family import Family
from plait.models.spec import ModelSpec


def translate(config: Any) -> ModelSpec:
    return replace(
        llama.translate(config, scale=config.attention_multiplier),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


GRANITE = Family("granite", "GraniteForCausalLM", translate, llama.TABLE)
