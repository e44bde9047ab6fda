"""Next-token prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.batch import Example, Microbatch, Stat, Stats
from plait.objectives.objective import Output


@dataclass(frozen=True)
class LanguageModelObjective:
    """The mean weighted loss over the supervised tokens. `loss` has an entry for each data set."""

    sources: int = 1

    def count(self, examples: Sequence[Example]) -> float:
        return float(sum(np.count_nonzero(example.weights) for example in examples))

    def empty_stats(self, device: torch.device) -> Stats:
        return {"loss": Stat(*torch.zeros(2, self.sources, dtype=torch.float64, device=device))}

    def __call__(self, output: Output, batch: Microbatch, scale: float) -> tuple[Tensor, Stats]:
        loss, losses = output.cross_entropy(batch.supervised, batch.targets, batch.weights * scale)
        stat = self.empty_stats(losses.device)["loss"]
        stat.total.index_add_(0, batch.sources, (losses * batch.weights).double())
        stat.weight.index_add_(0, batch.sources, torch.ones_like(losses, dtype=torch.float64))
        return loss, {"loss": stat}
