"""Next-token prediction, and multi-token prediction beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Stat, Stats, count_targets
from plait.objectives.objective import Objective, Output


@dataclass(frozen=True)
class LanguageModelObjective(Objective):
    """The mean weighted loss over the supervised tokens. `loss` has an entry for each data set."""

    sources: int = 1
    mtp_depth: int = 0
    mtp_weight: float = 0.0  # of the mean of the depths' losses

    def counts(self, examples: Sequence[Example]) -> list[float]:
        return [count_targets(examples, depth) for depth in range(self.mtp_depth + 1)]

    def empty_stats(self, device: torch.device) -> Stats:
        depths = range(1, self.mtp_depth + 1)
        names = [f"mtp_{depth}_{what}" for depth in depths for what in ("loss", "acceptance_rate")]
        return {"loss": Stat.zeros(device, self.sources)} | {n: Stat.zeros(device) for n in names}

    def __call__(
        self, output: Output, batch: Microbatch, scales: Sequence[float]
    ) -> tuple[Tensor, Stats]:
        main = output.cross_entropy(batch.weights * scales[0])
        loss = main.weighted_sum
        stats = {"loss": Stat.by_index(main.losses * batch.weights, batch.sources, self.sources)}
        for depth, (ahead, shifted) in enumerate(zip(output.ahead, batch.ahead, strict=True), 1):
            weights = shifted.weights * (scales[depth] * self.mtp_weight / self.mtp_depth)
            result = ahead.cross_entropy(weights)
            loss = loss + result.weighted_sum
            stats[f"mtp_{depth}_loss"] = Stat.of(result.losses * shifted.weights)
            stats[f"mtp_{depth}_acceptance_rate"] = Stat.of(100.0 * result.hits)
        return loss, stats
