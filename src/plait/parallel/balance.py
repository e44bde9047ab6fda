"""Divides a step's samples among data-parallel ranks and their micro-batches, by cost."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from plait.batch import Example, Sample, rows_of
from plait.parallel.layout import Layout

# The work of one document, given its length.
Cost = Callable[[int], float]


@dataclass(frozen=True)
class MicrobatchLimits:
    samples: int | None = None
    tokens: int | None = None  # a single longer sample is still let through


def divide(
    samples: Sequence[Sample], layout: Layout, limits: MicrobatchLimits, cost: Cost
) -> list[list[list[Example]]]:
    """The examples of each micro-batch of each DP rank. Every rank computes the same answer.

    All ranks get the same number of micro-batches, of which some may be empty.
    """
    if limits.samples is None:
        # A pack only sets the step's size; its rows are free to go where they fit best.
        samples = [sample[row.start : row.stop] for sample in samples for row in rows_of(sample)]
    units = sorted(
        ((sum(cost(len(example)) for example in sample), sample) for sample in samples),
        key=lambda unit: -unit[0],
    )
    shares = _spread(units, layout.dp)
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


_Unit = tuple[float, Sample]


def _spread(units: Sequence[_Unit], count: int, capacity: int | None = None) -> list[list[_Unit]]:
    """Give each unit, costliest first, to the group with the least work so far."""
    groups: list[list[_Unit]] = [[] for _ in range(count)]
    open_groups = [(0.0, index) for index in range(count)]
    for unit in units:
        load, index = heapq.heappop(open_groups)
        groups[index].append(unit)
        if len(groups[index]) != capacity:
            heapq.heappush(open_groups, (load + unit[0], index))
    return groups


def _fewest_microbatches(units: Sequence[_Unit], limits: MicrobatchLimits) -> int:
    by_samples = math.ceil(len(units) / limits.samples) if limits.samples else 1
    if limits.tokens is None:
        return max(1, by_samples)
    tokens = sum(min(_tokens([unit]), limits.tokens) for unit in units)
    return max(1, by_samples, math.ceil(tokens / limits.tokens))


def _fits(group: Sequence[_Unit], limits: MicrobatchLimits) -> bool:
    return limits.tokens is None or len(group) <= 1 or _tokens(group) <= limits.tokens


def _examples(group: Sequence[_Unit]) -> list[Example]:
    return [example for _, sample in group for example in sample]


def _tokens(group: Sequence[_Unit]) -> int:
    return sum(map(len, _examples(group)))
