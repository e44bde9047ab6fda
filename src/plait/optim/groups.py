"""Which learning rate and weight decay each parameter gets."""

from dataclasses import dataclass

from plait.config import Config
from plait.parallel.store import Shard

_TOKEN_MATRICES = ("embedding.weight", "head.weight", "score.weight")
_QK_NORMS = (".q_norm.weight", ".k_norm.weight")


@dataclass(frozen=True)
class Rule:
    peak_lr: float
    min_lr: float
    weight_decay: float


def suits_muon(shard: Shard) -> bool:
    return len(shard.spec.shape) > 1 and shard.name not in (*_TOKEN_MATRICES, "positions.weight")


def rule_for(shard: Shard, config: Config) -> Rule:
    decays = len(shard.spec.shape) > 1 or (
        config.apply_wd_to_qk_layernorm and shard.name.endswith(_QK_NORMS)
    )
    weight_decay = config.weight_decay if decays else 0.0
    if config.decoupled_lr is not None and shard.name in _TOKEN_MATRICES:
        return Rule(config.decoupled_lr, config.decoupled_floor, weight_decay)
    return Rule(config.peak_lr, config.min_lr, weight_decay)
