"""Tries the layouts that a model and its ranks allow, and puts them in order."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import Any

from plait.config import Config
from plait.config.base import spell
from plait.errors import UserError
from plait.parallel.layout import Layout, divisors, rank_objection
from plait.train.passes import DEFAULT_MICROBATCH_TOKENS
from plait.train.placement import Placement
from plait.train.planning.cost import Cost, estimate_cost
from plait.train.planning.job import Job
from plait.train.planning.memory import Memory, estimate_memory

# The estimate's own error.
_USABLE_SHARE = 0.9
# Each from the fastest to the leanest, roughly.
_RECOMPUTATIONS = ("none", "selective", "full")
_STRATEGIES = ("optim", "optim_grads", "optim_grads_params")
# With more, a device gains too little to be worth the memory.
_MICROBATCH_TOKENS = {"cpu": (768, 512), "cuda": (16384, 12288, 8192, 6144, 4096, 2048, 1024)}


@dataclass(frozen=True)
class Option:
    settings: dict[str, Any]  # that were chosen
    layout: Layout
    memory: Memory
    cost: Cost
    fits: bool

    @property
    def flags(self) -> str:
        fields = Config.model_fields
        changed = {n: v for n, v in self.settings.items() if v != fields[n].default}
        return " ".join(f"--{name} {spell(value)}" for name, value in changed.items())


def find_options(job: Job, config: Config, keep: Collection[str] = ()) -> list[Option]:
    """One for each choice of sizes: first those that fit, by speed, then the rest, by memory.

    Layout flags that the user gave stay as they are, and so do those in `keep`.
    """
    given = given_in(config) | {name: getattr(config, name) for name in keep}
    options = []
    for sizes in _choices_of_sizes(job, given):
        sized = config.model_copy(update=sizes)
        layout = Layout.of(sized, job.machine.ranks)
        if job.blueprint.spec.objection_to(layout) or rank_objection(layout):
            continue
        try:
            placement = Placement.of(sized.replace(), job.blueprint.spec, layout.ranks)
        except UserError:  # the user's own pipeline flags rule it out
            continue
        options.append(_best_savings(job, sized, sizes, placement, given))
    if not options:
        Placement.of(config, job.blueprint.spec, job.machine.ranks)  # which explains why
    return sorted(options, key=_preference)


def given_in(config: Config) -> dict[str, Any]:
    return {name: getattr(config, name) for name in config.model_fields_set}


def _preference(option: Option) -> tuple[bool, float]:
    return not option.fits, option.cost.seconds if option.fits else option.memory.total


def _choices_of_sizes(job: Job, given: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ranks, spec = job.machine.ranks, job.blueprint.spec
    choices: dict[str, list[Any]] = {
        "tensor_model_parallel_size": [
            n for n in divisors(ranks) if n <= job.machine.ranks_per_node
        ],
        "context_parallel_size": [n for n in divisors(ranks) if n == 1 or job.longest >= 1024 * n],
        "pipeline_model_parallel_size": [
            n for n in divisors(ranks) if 2 * n <= len(spec.layers) + 1
        ],
        "virtual_pipeline_model_parallel_size": [None, 2],
        "expert_model_parallel_size": divisors(ranks) if spec.router else [1],
    }
    choices |= {name: [given[name]] for name in choices.keys() & given.keys()}
    for values in product(*choices.values()):
        sizes = dict(zip(choices, values, strict=True))
        is_split = sizes["tensor_model_parallel_size"] > 1
        yield sizes | {"sequence_parallel": given.get("sequence_parallel", is_split)}


def _best_savings(
    job: Job, config: Config, sizes: dict[str, Any], placement: Placement, given: dict[str, Any]
) -> Option:
    """Return the fastest sharding, recomputation and micro-batch that fit, or else the leanest."""
    choices: dict[str, Sequence[Any]] = {
        "data_parallel_sharding_strategy": _STRATEGIES,
        "recompute_granularity": _RECOMPUTATIONS,
    }
    choices |= {name: [given[name]] for name in choices.keys() & given.keys()}
    if config.micro_batch_size is None:
        choices["micro_batch_tokens"] = _microbatch_choices(job, config)
    tries = []
    for values in product(*choices.values()):
        chosen = dict(zip(choices, values, strict=True))
        tried = config.model_copy(update=chosen)
        placed = replace(placement, strategy=tried.data_parallel_sharding_strategy)
        tries.append((estimate_cost(job, tried, placed), chosen, tried, placed))

    def option(cost: Cost, chosen: dict[str, Any], tried: Config, placed: Placement) -> Option:
        memory = estimate_memory(job, tried, placed)
        fits = memory.total <= _USABLE_SHARE * job.machine.memory
        return Option(sizes | chosen, placement.layout, memory, cost, fits)

    if not (leanest := option(*tries[-1])).fits:
        return leanest
    tries.sort(key=lambda tried: tried[0].seconds)
    return next(found for found in starmap(option, tries) if found.fits)


def _microbatch_choices(job: Job, config: Config) -> Sequence[int]:
    usual = DEFAULT_MICROBATCH_TOKENS[job.machine.device]
    if config.micro_batch_tokens is not None:
        return [config.micro_batch_tokens]
    # aux_loss is defined on micro-batches, and the result must not follow the device's memory.
    if "aux_loss" in config.balance_coefficients:
        return [usual]
    # The estimate does not know a vision tower's activations. In full tuning, a CPU takes more
    # memory for longer micro-batches, and is no faster.
    is_full_on_cpu = job.machine.device == "cpu" and job.blueprint.lora is None
    most = usual if job.blueprint.spec.vision or is_full_on_cpu else math.inf
    return [tokens for tokens in _MICROBATCH_TOKENS[job.machine.device] if tokens <= most]
