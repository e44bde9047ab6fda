"""The best evaluation so far."""

from dataclasses import dataclass

import torch

from plait.batch import Stat
from plait.config import Config
from plait.data import Data
from plait.errors import UserError
from plait.objectives.objective import Objective
from plait.train.metrics import Record, Sums


@dataclass
class Best:
    metric: str = "eval_loss"
    greater_is_better: bool = False
    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0

    def judged_as(self, config: Config) -> "Best":
        """The record starts afresh if a resumed run asks for another kind."""
        metric = "eval_" + (config.metric_for_best_model or "loss").removeprefix("eval_")
        greater = config.greater_is_better
        greater = (
            not any(word in metric for word in ("loss", "mse")) if greater is None else greater
        )
        is_same = (metric, greater) == (self.metric, self.greater_is_better)
        return self if is_same else Best(metric, greater)

    def compare(self, step: int, evaluation: Record) -> None:
        value, sign = evaluation.get(self.metric), 1 if self.greater_is_better else -1
        if value is not None and (self.value is None or sign * value > sign * self.value):
            self.value, self.step, self.evaluations_since = value, step, 0
        else:
            self.evaluations_since += 1


def check_metric(
    config: Config, best: Best, objective: Objective, data: Data, *, may_grow: bool
) -> None:
    """`may_grow`: callbacks can add fields, which are known only at the first evaluation."""
    if not config.seeks_best:
        return
    if not data.val_names:
        flag = "metric_for_best_model" if config.metric_for_best_model else "early_stop_interval"
        raise UserError(f"--{flag} needs --val_dataset or --split_dataset_ratio.")
    sums, empty = Sums(), objective.empty_stats(torch.device("cpu"))
    sums.add({name: Stat(stat.total, stat.weight + 1) for name, stat in empty.items()})
    if not may_grow and best.metric not in (known := sums.means(data.val_names, "eval_")):
        raise unknown_metric(config, known)


def unknown_metric(config: Config, evaluation: Record) -> UserError:
    return UserError(
        f"--metric_for_best_model {config.metric_for_best_model}: this run's evaluation gives "
        f"{', '.join(evaluation)}."
    )
