"""Learning from pairs: each row is a chosen document and then a rejected one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.batch import Example, Microbatch
from plait.objectives.documents import RowObjective
from plait.objectives.objective import Output, PerDocument

_METRICS = ("accuracy", "reward_margin", "chosen_reward", "rejected_reward")


def _reward_metrics(rewards: Tensor) -> dict[str, Tensor]:
    chosen, rejected = rewards[0::2], rewards[1::2]
    return dict(
        zip(_METRICS, (chosen > rejected, chosen - rejected, chosen, rejected), strict=True)
    )


@dataclass(frozen=True)
class Reward(RowObjective):
    """The Bradley-Terry loss on a model with one score."""

    metrics = _METRICS

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        metrics = _reward_metrics(output.pooled()[:, 0])
        return metrics | {"loss": -F.logsigmoid(metrics["reward_margin"])}


def _answer_log_probs(output: Output, batch: Microbatch) -> Tensor:
    """[documents, 2]: the sum over each answer, and its number of tokens."""
    by_token = torch.stack([output.log_probs() * batch.weights, batch.weights], dim=1)
    # In fp32, a sum near -1000 would keep only four digits of its small difference from another.
    return output.sum_by_document(by_token.double())


@dataclass(frozen=True)
class Dpo(RowObjective):
    beta: float
    is_ipo: bool
    metrics = _METRICS

    def notes(
        self, per_document: PerDocument, examples: Sequence[Example], training: bool
    ) -> Tensor:
        return per_document(_answer_log_probs, width=2, of_reference=True)[:, 0]

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        assert batch.notes is not None
        log_probs, lengths = _answer_log_probs(output, batch).unbind(1)
        ratios = log_probs - batch.notes
        metrics = _reward_metrics(self.beta * ratios)
        if not self.is_ipo:
            return metrics | {"loss": -F.logsigmoid(metrics["reward_margin"]).float()}
        means = ratios / lengths.clamp(min=1)  # IPO compares means over tokens, as TRL does
        return metrics | {"loss": (means[0::2] - means[1::2] - 0.5 / self.beta).square().float()}
