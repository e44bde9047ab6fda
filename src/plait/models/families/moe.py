"""What the mixture-of-experts families share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from plait.errors import UserError
from plait.models.families import llama
from plait.models.layers.mlp import MlpSpec
from plait.models.layers.moe import MoeSpec
from plait.models.layers.router import RouterSpec
from plait.models.names import Link, renames, under
from plait.models.spec import ModelSpec

EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj")
EXPERT_ROWS = (
    Link("experts.gate_up_proj", ("experts.gate.weight", "experts.up.weight")),
    Link("experts.down_proj", ("experts.down.weight",)),
)
_MOE_ROWS = (
    *EXPERT_ROWS,
    *renames({"gate": "router", "gate.e_score_correction_bias": "router.expert_bias"}),
)


def layer_rows(shared_name: str = "shared_experts") -> tuple[Link, ...]:
    shared = under(f"{shared_name}.", "shared.", llama.MLP_ROWS)
    gate = Link(f"{shared_name}_gate", ("shared_gate",))
    return (*llama.LAYER_ROWS, *under("mlp.", "mlp.", (*_MOE_ROWS, *shared, gate)))


def gated_mlp(config: Any, width: int) -> MlpSpec:
    return MlpSpec(width, config.hidden_act, gated=True)


def with_experts(
    spec: ModelSpec, moe: MoeSpec, is_sparse: Callable[[int], bool] = lambda _: True
) -> ModelSpec:
    router = moe.router
    if router.experts % router.groups:
        raise UserError(f"{router.experts} experts do not fall into {router.groups} groups.")
    if not 0 < router.top_k <= router.experts // router.groups * router.top_groups:
        raise UserError(f"A token cannot choose {router.top_k} of the experts that are open to it.")
    layers = (replace(old, mlp=moe) if is_sparse(i) else old for i, old in enumerate(spec.layers))
    return replace(spec, layers=tuple(layers))


def sigmoid_experts(config: Any) -> MoeSpec:
    """DeepSeek-V3's kind, which GLM-4.5 has too."""
    router = RouterSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        "sigmoid",
        normalises=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    shared_mlp = gated_mlp(config, shared * width) if shared else None
    return MoeSpec(router, gated_mlp(config, width), shared_mlp)
