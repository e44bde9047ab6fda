"""Which layers each pipeline stage holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from plait.errors import UserError
from plait.parallel.layout import Layout


@dataclass(frozen=True)
class Stage:
    """Stage i runs on PP rank i mod pp. The first also embeds; the last also has the head."""

    layers: range
    index: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


def plan_stages(
    layer_costs: Sequence[float],
    head_cost: float,
    layout: Layout,
    first_rank_layers: int | None = None,
    last_rank_layers: int | None = None,
) -> list[Stage]:
    """Cut the layers so that the slowest stage is as fast as it can be."""
    fixed: dict[int, int] = {}
    for rank, total in ((0, first_rank_layers), (layout.pp - 1, last_rank_layers)):
        if total is not None:
            share, extra = divmod(total, layout.vpp)
            for chunk in range(layout.vpp):
                # The stage with the embedding or the head is the last to get an extra layer.
                order = layout.vpp - 1 - chunk if rank == 0 else chunk
                fixed[chunk * layout.pp + rank] = share + (order < extra)
    _check_fixed(fixed, len(layer_costs), layout.stages)

    # best[n]: (sum of squared stage costs, edges) with n layers placed. Squares favour even stages.
    before = [0.0, *accumulate(layer_costs)]
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}
    for index in range(layout.stages):
        is_last = index == layout.stages - 1
        fewest = fixed.get(index, 0 if is_last else 1)
        most = fixed.get(index, len(layer_costs))
        reached: dict[int, tuple[float, list[int]]] = {}
        for start, (score, edges) in best.items():
            for stop in range(start + fewest, min(start + most, len(layer_costs)) + 1):
                cost = before[stop] - before[start] + is_last * head_cost
                option = (score + cost**2, [*edges, stop])
                reached[stop] = min(reached.get(stop, option), option)
        best = reached
    edges = best[len(layer_costs)][1]
    return [Stage(range(*pair), index, layout.stages) for index, pair in enumerate(pairwise(edges))]


def _check_fixed(fixed: dict[int, int], layers: int, stages: int) -> None:
    free, left = stages - len(fixed), layers - sum(fixed.values())
    has_empty_middle = any(count == 0 and 0 < index < stages - 1 for index, count in fixed.items())
    if left < free or (left and not free) or has_empty_middle:
        raise UserError(
            f"--decoder_first_pipeline_num_layers and --decoder_last_pipeline_num_layers place "
            f"{sum(fixed.values())} of the model's {layers} layers on {len(fixed)} of the {stages} "
            "stages. Every layer needs a stage, and every stage between the two ends a layer. "
            "Leave the flags out to balance the stages by cost."
        )
