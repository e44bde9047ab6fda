"""A step's traffic, bubble and time. The time is only good for putting layouts in order."""

from dataclasses import dataclass

from plait.config import Config
from plait.parallel.layout import Layout
from plait.train.placement import Placement
from plait.train.planning.job import Job, holders_of, local_count

# FLOP/s, and bytes a second within a node and between nodes: H100s on InfiniBand, or CPUs on gloo.
_RATES = {"cuda": (450e12, 200e9, 40e9), "cpu": (50e9, 1e9, 1e9)}
_RECOMPUTATION = {"none": 1.0, "selective": 1.04, "full": 4 / 3}
_EXPOSED_SHARE = {"DP": 0.3, "PP": 0.5}  # the rest overlaps with computation


@dataclass(frozen=True)
class Cost:
    bubble: float  # the share of a step in which a PP rank waits
    traffic: dict[str, float]  # bytes that a rank sends in a step, by parallelism
    seconds: float


def estimate_cost(job: Job, config: Config, placement: Placement) -> Cost:
    layout, spec = placement.layout, job.blueprint.spec
    number = job.microbatches(config, layout).number
    tokens = -(-config.global_batch_size // layout.dp) * job.sample_tokens / layout.cp
    length = max(1, round(min(job.sample_tokens, job.longest)))
    flops = [0.0] * layout.pp
    for stage in placement.stages:
        layers = sum(spec.layers[index].flops(spec.hidden_size, length) for index in stage.layers)
        flops[stage.index % layout.pp] += layers * _RECOMPUTATION[config.recompute_granularity]
        flops[stage.index % layout.pp] += spec.head_flops(length) * stage.is_last
    compute, near, far = _RATES[job.machine.device]
    busy = 3 * max(flops) / length * tokens / layout.tp / compute

    traffic = _activation_traffic(job, config, layout, tokens)
    traffic["DP"] = _weight_traffic(job, placement, number)
    # Each group's ranks lie within this many neighbours.
    reach = {"TP": layout.tp, "CP": layout.tp * layout.cp, "EP": layout.ep, "PP": layout.ranks}
    for name, sent in traffic.items():
        is_near = reach.get(name, layout.ranks // layout.pp) <= job.machine.ranks_per_node
        busy += sent / (near if is_near else far) * _EXPOSED_SHARE.get(name, 1)
    waiting = (layout.pp - 1) / (number * layout.vpp) / (3 if layout.zero_bubble else 1)
    sent_by_kind = {name: sent for name, sent in traffic.items() if sent}
    return Cost(waiting / (1 + waiting), sent_by_kind, busy * (1 + waiting))


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _activation_traffic(
    job: Job, config: Config, layout: Layout, tokens: float
) -> dict[str, float]:
    spec = job.blueprint.spec
    states = tokens * spec.hidden_size * job.machine.value_bytes
    passes = 3 if config.recompute_granularity == "full" else 2
    layers = len(spec.layers) / layout.pp * passes
    routed = (
        len(spec.expert_layers) / layout.pp * passes * (spec.router.top_k if spec.router else 0)
    )
    return {
        "TP": 4 * states * layers * _to_others(layout.tp),
        "CP": 3 * states * layers * _to_others(layout.cp) / layout.tp,
        "EP": 2 * states * routed * _to_others(layout.ep) / layout.tp,
        "PP": 2 * states * layout.vpp * layout.cp / layout.token_shards * (layout.pp > 1),
    }


def _weight_traffic(job: Job, placement: Placement, microbatches: int) -> float:
    layout, value = placement.layout, job.machine.value_bytes
    trained, frozen = {
        "no_shard": (8, 0),
        "optim": (4 + value, 0),
        "optim_grads": (4 * microbatches + value, 0),
        "optim_grads_params": ((4 + 2 * value) * microbatches, 2 * value * microbatches),
    }[placement.strategy]
    in_all = sum(
        local_count(kind, count, layout)
        * _to_others(holders_of(kind, layout))
        * (trained if kind.is_trained else frozen)
        for unit in job.parameters.values()
        for kind, count in unit.items()
    )
    return in_all / layout.pp
