"""A step's traffic, bubble and time. The time is only good for putting layouts in order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from plait.config import Config
from plait.parallel.layout import Layout
from plait.train.placement import Placement
from plait.train.planning.job import Job, holders_of, local_count


class _Rates(NamedTuple):
    flops: float
    memory: float  # bytes a second, like the next two
    near: float  # to a rank of the same node
    far: float  # through one network card
    launch: float  # the host's seconds for each op


# H100s on InfiniBand, or CPUs on gloo.
_RATES = {
    "cuda": _Rates(550e12, 2.8e12, 300e9, 40e9, 25e-6),
    "cpu": _Rates(50e9, 10e9, 1e9, 1e9, 0),
}
_RECOMPUTATION = {"none": 1.0, "selective": 1.03, "full": 4 / 3}
_OPS_PER_LAYER = {"dense": 70, "adapters": 50, "experts": 190}  # forward and backward
_PASSES_OVER_ROWS = 16  # to sort, activate and sum the experts' rows, forward and backward
# The least share of its traffic's time that a parallelism adds to a step. TP and CP overlap with
# nothing, and also leave smaller kernels.
_EXPOSED_SHARE = {"TP": 1.5, "CP": 1.5, "EP": 0.3, "PP": 0.5, "DP": 0.1}


@dataclass(frozen=True)
class Cost:
    bubble: float  # the share of a step in which a PP rank waits
    traffic: dict[str, float]  # bytes that a rank sends in a step, by parallelism
    seconds: float


def estimate_cost(job: Job, config: Config, placement: Placement) -> Cost:
    layout, rates = placement.layout, _RATES[job.machine.device]
    number = job.microbatches(config, layout).number
    tokens = -(-config.global_batch_size // layout.dp) * job.sample_tokens / layout.cp
    per_token = _flops_per_token(job, config, placement) / rates.flops
    per_token += _routed_bytes_per_token(job, config) / layout.pp / rates.memory
    busy = compute = per_token * tokens / layout.tp

    traffic = _activation_traffic(job, config, layout, tokens)
    # Each group's ranks lie within this many neighbours.
    reach = {"TP": layout.tp, "CP": layout.tp * layout.cp, "EP": layout.ep, "PP": layout.ranks}
    for name, sent in traffic.items():
        is_near = reach[name] <= job.machine.ranks_per_node
        seconds = sent / (rates.near if is_near else rates.far)
        busy += max(seconds * _EXPOSED_SHARE[name], seconds - compute / 4)

    traffic["DP"], seconds, copied = _weight_traffic(job, placement, number)
    # Traffic that comes once a step can hide behind one micro-batch only.
    cover = 0.9 * busy / (1 if placement.strategy.startswith("optim_grads") else number)
    busy += max(seconds * _EXPOSED_SHARE["DP"], seconds - cover) + copied / rates.memory
    busy = max(busy, number * _ops_per_microbatch(job, config) / layout.pp * rates.launch)

    waiting = (layout.pp - 1) / (number * layout.vpp) / (3 if layout.zero_bubble else 1)
    sent_by_kind = {name: sent for name, sent in traffic.items() if sent}
    return Cost(waiting / (1 + waiting), sent_by_kind, busy * (1 + waiting))


def _flops_per_token(job: Job, config: Config, placement: Placement) -> float:
    """Return those of the busiest PP rank, forward and backward."""
    flops = [0.0] * placement.layout.pp
    for stage in placement.stages:
        layers = sum(job.flops_per_token[index] for index in stage.layers)
        layers *= _RECOMPUTATION[config.recompute_granularity]
        flops[stage.index % len(flops)] += layers + job.flops_per_token[-1] * stage.is_last
    return (2 if job.blueprint.lora else 3) * max(flops)


def _routed_bytes_per_token(job: Job, config: Config) -> float:
    spec = job.blueprint.spec
    rows = len(spec.expert_layers) * (spec.router.top_k if spec.router else 0)
    passes = _PASSES_OVER_ROWS * _RECOMPUTATION[config.recompute_granularity]
    return rows * spec.hidden_size * job.machine.value_bytes * passes


def _ops_per_microbatch(job: Job, config: Config) -> float:
    spec, has_adapters = job.blueprint.spec, job.blueprint.lora is not None
    each = _OPS_PER_LAYER["dense"] + _OPS_PER_LAYER["adapters"] * has_adapters
    ops = len(spec.layers) * each + len(spec.expert_layers) * _OPS_PER_LAYER["experts"]
    return ops * _RECOMPUTATION[config.recompute_granularity]


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks


def _activation_traffic(
    job: Job, config: Config, layout: Layout, tokens: float
) -> dict[str, float]:
    spec, recompute = job.blueprint.spec, config.recompute_granularity
    states = tokens * spec.hidden_size * job.machine.value_bytes
    layers = len(spec.layers) / layout.pp * (3 if recompute == "full" else 2)
    routed = len(spec.expert_layers) / layout.pp * (spec.router.top_k if spec.router else 0)
    all_to_alls = {"none": 4, "selective": 5, "full": 6}[recompute]
    return {
        "TP": 4 * states * layers * _to_others(layout.tp),
        "CP": 3 * states * layers * _to_others(layout.cp) / layout.tp,
        "EP": all_to_alls * states * routed * _to_others(layout.ep) / layout.tp,
        "PP": 2 * states * layout.vpp * layout.cp / layout.token_shards * (layout.pp > 1),
    }


def _weight_traffic(
    job: Job, placement: Placement, microbatches: int
) -> tuple[float, float, float]:
    """Return the bytes that a rank sends, the seconds they take, and the bytes that it copies."""
    layout, machine, value = placement.layout, job.machine, job.machine.value_bytes
    rates = _RATES[machine.device]
    trained, frozen = {
        "no_shard": (8, 0),
        "optim": (4 + value, 0),
        "optim_grads": (4 * microbatches + value, 0),
        "optim_grads_params": ((4 + 2 * value) * microbatches, 2 * value * microbatches),
    }[placement.strategy]
    sent = near = far = copied = 0.0
    for kind, count in job.totals.items():
        holders, here = holders_of(kind, layout), local_count(kind, count, layout) / layout.pp
        size = here * (trained if kind.is_trained else frozen) * (holders > 1)
        # FSDP copies what it moves. Each micro-batch reads the weights, and adds to the gradients.
        copied += 2 * size + here * microbatches * (2 * value + 8 * kind.is_trained)
        sent += size * _to_others(holders)
        # Holders on one node pool their network cards. With EP as wide as a node, an expert has
        # only one holder there.
        apart = layout.ep if kind.is_expert else layout.tp
        on_node = min(holders, math.ceil(machine.ranks_per_node / apart))
        near += size * _to_others(holders) * (on_node > 1) / rates.near
        far += size * _to_others(holders) * (on_node < holders) / on_node / rates.far
    return sent, max(near, far), copied
