"""Which learning rate and weight decay each parameter gets."""

from dataclasses import dataclass

from plait.config import Config
from plait.parallel.sharding import Component
from plait.parallel.store import Shard

_TOKEN_MATRICES = ("embedding.weight", "head.weight", "score.weight")
_TABLES = ("positions.weight", "position_embedding.weight", "pos_embed.weight", "_taps.weight")
_QK_NORMS = (".q_norm.weight", ".k_norm.weight")


@dataclass(frozen=True)
class Rule:
    peak_lr: float
    min_lr: float
    weight_decay: float


def suits_muon(shard: Shard) -> bool:
    """Matrices that multiply activations, which tables and convolutions are not."""
    is_matrix = len(shard.spec.shape) == 2 or shard.spec.is_expert
    is_table = shard.name in _TOKEN_MATRICES or shard.name.endswith(_TABLES)
    return is_matrix and not is_table


def rates_of(component: Component, config: Config) -> tuple[float, float]:
    """The peak and the minimum, which keeps its ratio to the peak."""
    peak = {"vit": config.vit_lr, "aligner": config.aligner_lr}.get(component)
    if peak is None:
        return config.peak_lr, config.min_lr
    return peak, config.min_lr and config.min_lr * peak / config.peak_lr


def rule_for(shard: Shard, config: Config) -> Rule:
    decays = len(shard.spec.shape) > 1 or (
        config.apply_wd_to_qk_layernorm and shard.name.endswith(_QK_NORMS)
    )
    weight_decay = config.weight_decay if decays else 0.0
    if config.decoupled_lr is not None and shard.name in _TOKEN_MATRICES:
        return Rule(config.decoupled_lr, config.decoupled_floor, weight_decay)
    return Rule(*rates_of(shard.spec.component, config), weight_decay)
