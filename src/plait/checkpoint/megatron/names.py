"""The name table: how Plait's parameters make up Megatron's tensors, in any family."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.errors import UserError
from plait.models.blueprint import EMBEDDING, HEAD, Blueprint
from plait.models.layers.attention import AttentionSpec
from plait.models.layers.latent_attention import LatentAttentionSpec
from plait.models.layers.mlp import MlpSpec
from plait.models.layers.moe import MoeSpec
from plait.models.names import Link, Shapes, renames, tensors_of, under
from plait.models.spec import LayerSpec

# Those whose logits the tests compare with megatron-core's.
FAMILIES = (
    *("deepseek_v3", "glm4_moe", "gpt2", "llama", "mistral", "mixtral"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
LAYERS = "decoder.layers."
EXPERTS = "mlp.experts.experts."
MTP_BLOCK = "transformer_layer."

_OUTER = renames(
    {
        "embedding.word_embeddings": "embedding",
        "embedding.position_embeddings": "positions",
        "decoder.final_layernorm": "norm",
        "output_layer": "head",
    }
)
_MTP = renames(
    {
        "enorm": "embedding_norm",
        "hnorm": "hidden_norm",
        "eh_proj": "projection",
        "final_layernorm": "norm",
    }
)
_ATTENTION = (
    Link("self_attention.linear_qkv.layer_norm", ("mixer_norm",)),
    Link("self_attention.linear_qkv", ("mixer.q", "mixer.k", "mixer.v")),
    *under(
        "self_attention.",
        "mixer.",
        renames({"q_layernorm": "q_norm", "k_layernorm": "k_norm", "linear_proj": "out"}),
    ),
)
# A part with two rows has one name in TransformerEngine's layers and one in Megatron's own.
_LATENT_ATTENTION = (
    Link("input_layernorm", ("mixer_norm",)),
    *under(
        "self_attention.",
        "mixer.",
        renames(
            {
                "linear_q_proj": "q",
                "linear_q_down_proj": "q_down",
                "linear_q_up_proj.layer_norm": "q_down_norm",
                "q_layernorm": "q_down_norm",
                "linear_q_up_proj": "q_up",
                "linear_kv_down_proj": "kv_down",
                "linear_kv_up_proj.layer_norm": "kv_down_norm",
                "kv_layernorm": "kv_down_norm",
                "linear_kv_up_proj": "kv_up",
                "linear_proj": "out",
            }
        ),
    ),
)
_FUSED_MLP_NORM = Link("mlp.linear_fc1.layer_norm", ("mlp_norm",))
_SEPARATE_MLP_NORM = Link("pre_mlp_layernorm", ("mlp_norm",))
_ROUTING = renames(
    {
        "mlp.router": "mlp.router",
        "mlp.router.expert_bias": "mlp.router.expert_bias",
        "mlp.shared_experts.gate_weight": "mlp.shared_gate.weight",
    }
)


@dataclass(frozen=True)
class Entry:
    """One of Megatron's tensors, for one layer. Its parts are stacked by rows, group by group."""

    name: str  # a decoder layer's is without its prefix, which varies
    parts: tuple[str, ...]
    layer: int | None = None
    groups: int = 1  # of queries that share a key and a value

    @property
    def is_experts(self) -> bool:
        return EXPERTS in self.name

    @property
    def is_vocabulary(self) -> bool:
        return self.parts[0] in (EMBEDDING, HEAD)

    def key(self, *, stacked: bool) -> str:
        """Layers that are all alike may share one tensor, with a leading axis."""
        if self.layer is None:
            return self.name
        return f"{LAYERS}{self.name}" if stacked else f"{LAYERS}{self.layer}.{self.name}"

    def heights(self, shapes: Shapes) -> list[int]:
        """Each part's rows in one group."""
        return [shapes[part][int(self.is_experts)] // self.groups for part in self.parts]

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        """Of one expert, if it has experts."""
        columns = shapes[self.parts[0]][1 + self.is_experts :]
        return (self.groups * sum(self.heights(shapes)), *columns)

    def join(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return torch.cat([part.unflatten(0, (self.groups, -1)) for part in parts], 1).flatten(0, 1)

    def runs(self, part: str, rows: slice, shapes: Shapes) -> Iterator[slice]:
        """Where these rows of one part lie in the joined tensor."""
        heights, position = self.heights(shapes), self.parts.index(part)
        height = heights[position]
        for group in range(rows.start // height, -(-rows.stop // height)):
            shift = group * (sum(heights) - height) + sum(heights[:position])
            start, stop = max(rows.start, group * height), min(rows.stop, (group + 1) * height)
            yield slice(start + shift, stop + shift)


def entries(blueprint: Blueprint) -> list[Entry]:
    """For every parameter of the model and its MTP heads. Refuses a model that Megatron lacks."""
    check_supported(blueprint)
    spec = blueprint.spec

    def expand(rows: list[Link], layer: int | None = None, kind: int = -1) -> Iterator[Entry]:
        groups = getattr(spec.layers[kind].mixer, "kv_heads", 1)
        for link in tensors_of(rows, blueprint.parameters):
            name = link.name.replace(".layer_norm.", ".layer_norm_")
            yield Entry(name, link.parts, layer, groups if len(link.parts) == 3 else 1)

    found = list(expand(list(_OUTER)))
    for index, layer in enumerate(spec.layers):
        found += expand(under("", f"layers.{index}.", _layer_rows(layer)), index, index)
    for head in range(spec.mtp_heads):
        rows = [*_MTP, *under(MTP_BLOCK, "block.", _layer_rows(spec.layers[-1]))]
        found += expand(under(f"mtp.layers.{head}.", f"mtp.{head}.", rows))
    if homeless := blueprint.parameters.keys() - {part for e in found for part in e.parts}:
        raise UserError(f"Megatron's checkpoints have no place for this model's {min(homeless)}.")
    return found


def _layer_rows(layer: LayerSpec) -> list[Link]:
    is_latent, mlp = isinstance(layer.mixer, LatentAttentionSpec), layer.mlp
    is_sparse = isinstance(mlp, MoeSpec)
    rows = list(_LATENT_ATTENTION if is_latent else _ATTENTION)
    if not (is_latent and is_sparse):
        rows.append(_FUSED_MLP_NORM)
    if is_latent or is_sparse:
        rows.append(_SEPARATE_MLP_NORM)
    if not is_sparse:
        return [*rows, *_mlp_rows("mlp.", "mlp.", isinstance(mlp, MlpSpec) and mlp.gated)]
    shared = _mlp_rows("mlp.shared_experts.", "mlp.shared.")
    return [*rows, *_ROUTING, *_mlp_rows(EXPERTS, "mlp.experts."), *shared]


def _mlp_rows(name: str, part: str, gated: bool = True) -> list[Link]:
    first = Link("linear_fc1", ("gate", "up") if gated else ("up",))
    return under(name, part, (first, Link("linear_fc2", ("down",))))


def check_supported(blueprint: Blueprint) -> None:
    if reason := _objection(blueprint):
        raise UserError(
            f"This model cannot move to or from Megatron's checkpoints: {reason}. "
            "Use its Hugging Face weights."
        )


def _objection(blueprint: Blueprint) -> str | None:
    if (model_type := blueprint.family.model_type) not in FAMILIES:
        return f"its type is {model_type}, and Plait converts {', '.join(FAMILIES)}"
    for layer in blueprint.spec.layers:
        mixer = layer.mixer
        if isinstance(mixer, LatentAttentionSpec) and (mixer.bias or not mixer.interleaved):
            return "Megatron's latent attention needs rope_interleave and no attention_bias"
        if isinstance(mixer, AttentionSpec):
            if mixer.output_bias != getattr(layer.mlp, "bias", False):
                return "Megatron gives a bias to both attention's output and the MLP, or to neither"
            if mixer.scale != getattr(blueprint.spec.layers[0].mixer, "scale", None):
                return "Megatron cannot scale attention by the layer's number"
    return None
