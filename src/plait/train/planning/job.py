"""What is to be run, and where: all that the estimates start from."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import NamedTuple

from plait.config import Config
from plait.models.blueprint import Blueprint
from plait.parallel.layout import Layout
from plait.parallel.sharding import Split
from plait.parallel.stages import Stage
from plait.train.passes import microbatch_limits


@dataclass(frozen=True)
class Machine:
    device: str  # "cpu" or "cuda"
    ranks: int
    ranks_per_node: int
    memory: float  # bytes for each rank
    value_bytes: int  # of the dtype that it computes in
    has_fla: bool = False  # whose kernels keep less than the delta rule's twin


class Kind(NamedTuple):
    """Parameters of one kind take the same memory each."""

    is_trained: bool
    is_expert: bool
    is_split: bool  # among TP ranks


class Units(NamedTuple):
    """The numbers of a stage's parameters, in the groups that FSDP gathers."""

    layers: list[dict[Kind, int]]
    head: dict[Kind, int]  # unless it is tied to the embedding
    root: dict[Kind, int]


class Microbatches(NamedTuple):
    number: int  # on each DP rank
    tokens: int  # in the largest, over its CP ranks
    most: int  # their number in a step of unusually long rows


@dataclass(frozen=True)
class Job:
    blueprint: Blueprint
    machine: Machine
    longest: int  # tokens of the longest row, which no micro-batch divides
    sample_tokens: float  # of a typical example or pack
    has_reference: bool = False  # DPO's frozen second model

    @cached_property
    def parameters(self) -> dict[str, dict[Kind, int]]:
        """Their numbers, by layer or by the first word of their names."""
        counts: dict[str, dict[Kind, int]] = defaultdict(lambda: defaultdict(int))
        for name, spec in self.blueprint.parameters.items():
            unit, number = name.split(".")[:2]
            is_split = any(isinstance(axis, Split) for axis in spec.axes) and not spec.is_expert
            kind = Kind(name in self.blueprint.trained, spec.is_expert, is_split)
            counts[number if unit == "layers" else unit][kind] += math.prod(spec.shape)
        return dict(counts)

    @cached_property
    def totals(self) -> Counter[Kind]:
        return sum(map(Counter, self.parameters.values()), Counter())

    @cached_property
    def flops_per_token(self) -> list[float]:
        """Of each layer's forward pass, and then of the head's."""
        spec, length = self.blueprint.spec, max(1, round(min(self.sample_tokens, self.longest)))
        layers = [layer.flops(spec.hidden_size, length) for layer in spec.layers]
        return [flops / length for flops in (*layers, spec.head_flops(length))]

    @cached_property
    def learning_sublayers(self) -> frozenset[str]:
        """Such as `layers.3.mlp`."""
        found = (re.match(r".*?\.(mixer|mlp)(?=\.)", name) for name in self.blueprint.trained)
        return frozenset(match[0] for match in found if match)

    @cached_property
    def first_learning_layer(self) -> int:
        """The layers before it keep nothing for the backward pass."""
        units = [u for u, counts in self.parameters.items() if any(k.is_trained for k in counts)]
        if {"embedding", "positions", "vision"} & set(units):
            return 0
        return min(map(int, filter(str.isdecimal, units)), default=len(self.blueprint.spec.layers))

    def units_of(self, stage: Stage) -> Units:
        names = {"embedding", "positions", "vision"} if stage.is_first else set()
        if stage.is_last:
            names |= {"norm", "score", "mtp"}
            names |= {"embedding"} if self.blueprint.spec.embeds_at_both_ends else set()
        return Units(
            [self.parameters[str(layer)] for layer in stage.layers],
            self.parameters.get("head", {}) if stage.is_last else {},
            sum((Counter(self.parameters.get(name, {})) for name in names), Counter()),
        )

    def microbatches(self, config: Config, layout: Layout) -> Microbatches:
        """As `parallel.balance.divide` would cut a step."""
        samples = math.ceil(config.global_batch_size / layout.dp)
        size, limit = astuple(microbatch_limits(config, self.machine.device, layout.cp))
        at_once = min(size or samples, samples)
        if limit is not None:
            at_once = min(at_once, max(1, int(limit / self.sample_tokens)))
        number = math.ceil(samples / at_once)
        if size is None and layout.pp > 1:
            number = max(number, min(samples, 4 * layout.pp))
        tokens = math.ceil(samples / number) * self.sample_tokens
        most = number
        if limit is not None and self.machine.device == "cuda":
            # A GPU has nothing to spill to, so it must hold the longest step too.
            tokens = max(tokens, min(limit, math.ceil(samples / number) * self.longest))
            most = max(number, min(samples, math.ceil(samples * self.longest / limit)))
        longest = max(self.longest, self.sample_tokens if size else 0)
        return Microbatches(number, round(max(tokens, longest)), most)


def local_count(kind: Kind, count: int, layout: Layout) -> float:
    """Of these parameters, how many a rank computes with."""
    return count / (layout.ep if kind.is_expert else layout.tp if kind.is_split else 1)


def holders_of(kind: Kind, layout: Layout) -> int:
    """The ranks that compute with the same ones."""
    return layout.ranks // layout.pp // (layout.ep if kind.is_expert else layout.tp)
