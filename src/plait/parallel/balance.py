"""Divides a step's samples among data-parallel ranks and their micro-batches, by cost."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import itemgetter

from plait.batch import Sample
from plait.parallel.layout import Layout

# The work of one document, given its length.
Cost = Callable[[int], float]


@dataclass(frozen=True)
class MicrobatchLimits:
    samples: int | None = None
    tokens: int | None = None  # a single longer sample is still let through


def divide(
    samples: Sequence[Sample], layout: Layout, limits: MicrobatchLimits, cost: Cost
) -> list[list[list[int]]]:
    """The examples of each micro-batch of each DP rank. Every rank computes the same answer.

    Examples are given by their place among all the samples' examples. All ranks get the same number
    of micro-batches, of which some may be empty.
    """
    shares = _spread(_units(samples, cost, by_row=limits.samples is None), layout.dp)
    most = max(map(len, shares))

    count = max(_fewest_microbatches(share, limits) for share in shares)
    if limits.samples is None and layout.pp > 1:
        count = max(count, min(most, 4 * layout.pp))  # or the pipeline would mostly wait
    in_rounds = layout.vpp > 1 or layout.zero_bubble  # of one micro-batch for each PP rank
    while True:
        if in_rounds and count > layout.pp:
            count += -count % layout.pp
        plan = [_spread(share, count, limits.samples) for share in shares]
        if count >= most or all(_fits(group, limits) for groups in plan for group in groups):
            return [[_examples(group) for group in groups] for groups in plan]
        count += 1 + count // 16


# Examples that stay together: their cost, their tokens, the first one's place, and the next unit's.
_Unit = tuple[float, int, int, int]
_cost_of, _tokens_of = itemgetter(0), itemgetter(1)


def _units(samples: Sequence[Sample], cost: Cost, by_row: bool) -> list[_Unit]:
    """The costliest come first."""
    examples = [example for sample in samples for example in sample]
    lengths = [len(example.tokens) for example in examples]
    costs = list(map(cost, lengths))
    if by_row:  # A pack only sets the step's size; its rows are free to go where they fit best.
        edges = [place for place, example in enumerate(examples) if example.part == 0]
        edges.append(len(examples))
    else:
        edges = [0, *accumulate(map(len, samples))]
    units = [(sum(costs[a:b]), sum(lengths[a:b]), a, b) for a, b in pairwise(edges)]
    return sorted(units, key=_cost_of, reverse=True)


def _spread(units: Sequence[_Unit], count: int, capacity: int | None = None) -> list[list[_Unit]]:
    """Give each unit, costliest first, to the group with the least work so far."""
    groups: list[list[_Unit]] = [[] for _ in range(count)]
    open_groups = [(0.0, index) for index in range(count)]
    for unit in units:
        load, index = open_groups[0]
        groups[index].append(unit)
        if len(groups[index]) == capacity:
            heapq.heappop(open_groups)
        else:
            heapq.heapreplace(open_groups, (load + unit[0], index))
    return groups


def _fewest_microbatches(units: Sequence[_Unit], limits: MicrobatchLimits) -> int:
    by_samples = math.ceil(len(units) / limits.samples) if limits.samples else 1
    if (limit := limits.tokens) is None:
        return max(1, by_samples)
    tokens = sum(min(length, limit) for length in map(_tokens_of, units))
    return max(1, by_samples, math.ceil(tokens / limit))


def _fits(group: Sequence[_Unit], limits: MicrobatchLimits) -> bool:
    return limits.tokens is None or len(group) <= 1 or sum(map(_tokens_of, group)) <= limits.tokens


def _examples(group: Sequence[_Unit]) -> list[int]:
    return [place for _, _, start, stop in group for place in range(start, stop)]
