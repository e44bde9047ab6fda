"""Mistral is Llama with a sliding window, and Mixtral is Mistral with experts."""

from typing import Any

from plait.models.families import llama, moe
from plait.models.families.family import Family
from plait.models.layers.moe import MoeSpec
from plait.models.layers.router import RouterSpec
from plait.models.spec import ModelSpec


def translate_mistral(config: Any) -> ModelSpec:
    return llama.llama_like(config, windows=[config.sliding_window] * config.num_hidden_layers)


def translate_mixtral(config: Any) -> ModelSpec:
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok)
    experts = MoeSpec(router, moe.gated_mlp(config, config.intermediate_size))
    return moe.with_experts(translate_mistral(config), experts)


MISTRAL = Family(
    "mistral", "MistralForCausalLM", translate_mistral, llama.OUTER_ROWS, llama.LAYER_ROWS
)
MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    translate_mixtral,
    llama.OUTER_ROWS,
    moe.layer_rows(),
    file_renames=((".mlp.", ".block_sparse_moe."),),
    expert_names=("w1", "w3", "w2"),
)
