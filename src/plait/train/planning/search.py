"""Tries the layouts that a model and its ranks allow, and puts them in order."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from plait.config import Config
from plait.config.base import spell
from plait.errors import UserError
from plait.parallel.layout import Layout, divisors, rank_objection
from plait.train.placement import Placement
from plait.train.planning.cost import Cost, estimate_cost
from plait.train.planning.job import Job
from plait.train.planning.memory import Memory, estimate_memory

# The estimate's own error.
_USABLE_SHARE = 0.9
_SAVINGS = [  # from the fastest to the leanest, roughly
    {"recompute_granularity": recompute, "data_parallel_sharding_strategy": strategy}
    for recompute in ("none", "selective", "full")
    for strategy in ("optim", "optim_grads", "optim_grads_params")
]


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


def find_options(job: Job, config: Config) -> list[Option]:
    """One for each choice of sizes: first those that fit, by speed, then the rest, by memory.

    Layout flags that the user gave stay as they are.
    """
    given = {name: getattr(config, name) for name in config.model_fields_set}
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
    options = []
    for savings in _SAVINGS:
        chosen: dict[str, Any] = {name: given.get(name, value) for name, value in savings.items()}
        tried = config.model_copy(update=chosen)
        placed = replace(placement, strategy=tried.data_parallel_sharding_strategy)
        memory, cost = estimate_memory(job, tried, placed), estimate_cost(job, tried, placed)
        fits = memory.total <= _USABLE_SHARE * job.machine.memory
        options.append(Option(sizes | chosen, placement.layout, memory, cost, fits))
        if options[0].fits:
            break
    return min(options, key=_preference)
