"""Qwen2 adds biases to Llama's queries, keys and values; Qwen3 normalises queries and keys."""

from typing import Any

from plait.models.families import llama
from plait.models.families.family import Family
from plait.models.layers.norm import NormSpec
from plait.models.spec import ModelSpec


def _windows(config: Any) -> list[int | None]:
    kinds = config.layer_types
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def translate_qwen2(config: Any) -> ModelSpec:
    return llama.llama_like(config, windows=_windows(config), qkv_bias=True)


def translate_qwen3(config: Any) -> ModelSpec:
    return llama.llama_like(
        config,
        windows=_windows(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norm=NormSpec("rms", config.rms_norm_eps),
    )


QWEN2 = Family("qwen2", "Qwen2ForCausalLM", translate_qwen2, llama.TABLE)
QWEN3 = Family("qwen3", "Qwen3ForCausalLM", translate_qwen3, llama.TABLE)
