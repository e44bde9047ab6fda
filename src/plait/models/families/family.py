"""What a family provides, and the translations that families share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from plait.errors import UserError
from plait.models.layers.mlp import ACTIVATIONS
from plait.models.layers.rotary import RotarySpec
from plait.models.names import Link, Shapes, renames, under
from plait.models.spec import ModelSpec

_MTP_ROWS = renames(
    {
        "enorm": "embedding_norm",
        "hnorm": "hidden_norm",
        "eh_proj": "projection",
        "shared_head.norm": "norm",
    }
)


@dataclass(frozen=True)
class Family:
    """Names are those of transformers' model in memory. Rows that a model lacks are skipped."""

    model_type: str
    architecture: str  # transformers' causal language model class
    translate: Callable[[Any], ModelSpec]  # from transformers' config object
    outer_rows: tuple[Link, ...]
    layer_rows: tuple[Link, ...]  # within one layer
    base_prefix: str = "model."  # absent from the names in files saved without the head
    layers_name: str = "layers"
    # How files differ: (text in memory, text in files), and a tensor for each expert's matrices.
    file_renames: tuple[tuple[str, str], ...] = ()
    expert_names: tuple[str, str, str] | None = None  # gate, up, down
    stores_mtp_as_layers: bool = False
    first_mtp_rows: tuple[Link, ...] = ()  # whole names for the first head's own modules
    # A user's family reads its config as that of the family which it is like.
    like: str | None = None
    adapt_config: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def config_type(self) -> str:
        return self.like or self.model_type

    def rows(self, layers: int) -> list[Link]:
        rows = [*self.outer_rows, Link("score", ("score",))]
        for index in range(layers):
            rows += under(self._layer_prefix(index), f"layers.{index}.", self.layer_rows)
        return rows

    def mtp_prefix(self, layers: int, head: int) -> str:
        if self.stores_mtp_as_layers:
            return self._layer_prefix(layers + head)
        return f"mtp.layers.{head}."

    def mtp_rows(self, layers: int, head: int) -> list[Link]:
        rows = [*_MTP_ROWS, *under("", "block.", self.layer_rows)]
        rows = under(self.mtp_prefix(layers, head), f"mtp.{head}.", rows)
        if head == 0 and self.first_mtp_rows:
            rows[: len(_MTP_ROWS)] = under("", "mtp.0.", self.first_mtp_rows)
        return rows

    def spellings(self, link: Link, shapes: Shapes) -> Iterator[list[Link]]:
        """The ways in which files may hold a tensor, the usual one first."""
        for renamed in (self, replace(self, file_renames=())):
            yield renamed.in_files(link, shapes)
            yield replace(renamed, expert_names=None).in_files(link, shapes)

    def in_files(self, link: Link, shapes: Shapes) -> list[Link]:
        """A tensor as this family's checkpoints usually spell it."""
        name = link.name
        for in_memory, in_files in self.file_renames:
            name = name.replace(in_memory, in_files)
        if not (link.is_experts and self.expert_names):
            return [replace(link, name=name)]
        owner = name.rpartition(".")[0]
        matrices = self.expert_names[:2] if len(link.parts) == 2 else self.expert_names[2:]
        return [
            Link(f"{owner}.{expert}.{matrix}.weight", (part,), expert=expert)
            for expert in range(shapes[link.parts[0]][0])
            for matrix, part in zip(matrices, link.parts, strict=True)
        ]

    def _layer_prefix(self, index: int) -> str:
        return f"{self.base_prefix}{self.layers_name}.{index}."


def known_activation(name: str) -> str:
    if name not in ACTIVATIONS:
        raise UserError(f"The activation {name!r} is not one of {', '.join(ACTIVATIONS)}.")
    return name


def rotary_spec(config: Any, rotated_channels: int) -> RotarySpec:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters["rope_type"]
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        raise UserError(f"The rope_type {kind!r} is not one of {', '.join(ROPE_INIT_FUNCTIONS)}.")

    def frequencies(length: int) -> tuple[Tensor, float]:
        if kind != "default":
            return ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)
        exponents = torch.arange(0, rotated_channels, 2).float() / rotated_channels
        return 1.0 / parameters["rope_theta"] ** exponents, 1.0

    fixed_up_to = {
        "dynamic": config.max_position_embeddings,
        "longrope": parameters.get("original_max_position_embeddings"),
    }
    return RotarySpec(frequencies, fixed_up_to.get(kind))
