"""What a family provides, and the translations that families share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.errors import UserError
from plait.models.layers.mlp import ACTIVATIONS
from plait.models.layers.rotary import RotarySpec
from plait.models.names import Link
from plait.models.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str  # transformers' causal language model class
    translate: Callable[[Any], ModelSpec]  # from transformers' config object
    table: tuple[Link, ...]  # modules, with `{i}` for the layer; those a model lacks are skipped
    base_prefix: str = "model."  # absent from the names in files saved without the head


def known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UserError(f"The activation {name!r} is not one of {', '.join(ACTIVATIONS)}.")
    return name


def rotary_spec(config: Any, head_dim: int) -> RotarySpec:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise UserError(f"The rope_type {kind!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}.")

    def frequencies(length: int) -> tuple[Tensor, float]:
        if kind != "default":
            return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0

    fixed_up_to = {
        "dynamic": config.max_position_embeddings,
        "longrope": parameters.get("original_max_position_embeddings"),
    }
    return RotarySpec(frequencies, fixed_up_to.get(kind))
