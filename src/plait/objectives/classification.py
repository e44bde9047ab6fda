"""Single-label and multi-label classification, and regression."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from plait.batch import Example, Microbatch, Stat, Stats
from plait.config.task import ProblemType
from plait.errors import UserError
from plait.objectives.documents import RowObjective
from plait.objectives.objective import Output


@dataclass(frozen=True)
class Labels:
    problem_type: ProblemType
    names: tuple[str, ...]  # one for each output

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def target(self, label: Any) -> list[float]:
        """One number for each output: a value to regress, or how much that class applies."""
        items, size = label if isinstance(label, list) else [label], len(self.names)
        is_soft = isinstance(label, list) and items and all(type(item) is float for item in items)
        if self.problem_type == "regression" or is_soft:
            if len(items) != size or any(isinstance(item, str) for item in items):
                raise UserError(f"The label {label!r} is not {size} number{'s' * (size > 1)}.")
            return [float(item) for item in items]
        if isinstance(label, list) and self.problem_type == "single_label_classification":
            raise UserError(f"The label {label!r} is a list, and the model picks a single label.")
        target = [0.0] * size
        for item in items:
            target[self.index(item)] = 1.0
        return target

    def index(self, label: Any) -> int:
        """By name, or else a whole number is the index itself."""
        if str(label) in self._indices:
            return self._indices[str(label)]
        if not isinstance(label, str) and label in range(len(self.names)):
            return int(label)
        known = ", ".join(self.names[:5]) + ", …" * (len(self.names) > 5)
        raise UserError(f"The label {label!r} is none of the model's {len(self.names)}: {known}.")


@dataclass(frozen=True)
class _Labelled(RowObjective):
    outputs: Labels

    def labels(self, examples: Sequence[Example]) -> dict[str, NDArray]:
        targets = np.array([self.outputs.target(e.label) for e in examples], np.float32)
        return super().labels(examples) | {"targets": targets.reshape(-1, len(self.outputs.names))}


@dataclass(frozen=True)
class Classification(_Labelled):
    metrics = ("accuracy",)

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        scores, targets = output.pooled(), batch.labels["targets"]
        if self.outputs.problem_type == "single_label_classification":
            loss = F.cross_entropy(scores, targets, reduction="none")
            chosen = F.one_hot(scores.argmax(1), scores.shape[1]).bool()
        else:
            loss = F.binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
            chosen = scores > 0
        wanted = targets > 0.5
        return {
            "loss": loss,
            "accuracy": (chosen == wanted).all(1),
            "chosen": chosen,
            "wanted": wanted,
        }

    def empty_stats(self, device: torch.device) -> Stats:
        return super().empty_stats(device) | {
            "macro_f1": Stat.zeros(device, len(self.outputs.names))
        }

    def stats_of(self, values: Mapping[str, Tensor], batch: Microbatch) -> Stats:
        chosen, wanted = values["chosen"], values["wanted"]
        f1_by_class = Stat(2.0 * (chosen & wanted).sum(0), 1.0 * (chosen.sum(0) + wanted.sum(0)))
        return super().stats_of(values, batch) | {"macro_f1": f1_by_class}


@dataclass(frozen=True)
class Regression(_Labelled):
    metrics = ("mse",)

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        error = (output.pooled() - batch.labels["targets"]).square().mean(1)
        return {"loss": error, "mse": error}
