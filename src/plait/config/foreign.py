"""Flags of ms-swift and Megatron that are not Plait's own, and what becomes of each."""

from typing import Any

from plait.config.base import spell
from plait.errors import UserError

# These only pick one of Megatron's implementations, or ask for what Plait always does.
IGNORED = frozenset(
    {
        "attention_backend",
        "bias_activation_fusion",
        "bias_dropout_fusion",
        "cross_entropy_fusion_impl",
        "cross_entropy_loss_fusion",
        "gradient_accumulation_fusion",
        "masked_softmax_fusion",
        "moe_grouped_gemm",
        "moe_permute_fusion",
        "moe_shared_expert_overlap",
        "no_load_rng",  # the seed and the step fix every random number
        "no_save_rng",
        "overlap_grad_reduce",
        "overlap_param_gather",
        "padding_free",
        "use_hf",
    }
)

# These would change the result. Each is accepted only at a value that asks for nothing new.
UNSUPPORTED: dict[str, tuple[str, ...]] = {
    "aligner_lr": (),
    "fp8_format": (),
    "freeze_aligner": ("true",),
    "freeze_llm": ("false",),
    "freeze_vit": ("true",),
    "mcore_model": (),
    "new_special_tokens": (),
    "num_labels": (),
    "save_safetensors": ("true",),
    "task_type": ("causal_lm",),
    "to_mcore": ("false",),
    "vit_lr": (),
}


def is_foreign(name: str) -> bool:
    return name in IGNORED or name in UNSUPPORTED


def notice_for(name: str, value: Any) -> str:
    """The line to show for a foreign flag that is harmless. Refuses one that is not."""
    if name in IGNORED:
        return f"--{name} is ignored: it picks an implementation, and Plait has its own."
    if spell(value).lower() in UNSUPPORTED[name]:
        return f"--{name} {spell(value)} is what Plait does anyway."
    raise UserError(f"--{name} {spell(value)} is not supported. Leave it out.")
