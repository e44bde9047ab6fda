"""Mistral: Llama with a sliding window."""

from typing import Any

from plait.models.families import llama
from plait.models.families.family import Family
from plait.models.spec import ModelSpec


def translate(config: Any) -> ModelSpec:
    return llama.llama_like(config, windows=[config.sliding_window] * config.num_hidden_layers)


MISTRAL = Family("mistral", "MistralForCausalLM", translate, llama.TABLE)
