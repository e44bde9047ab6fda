"""Embedding models and rerankers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from plait.batch import Example, Microbatch, rows_of
from plait.objectives.documents import RowObjective
from plait.objectives.objective import Output, PerDocument
from plait.parallel.transfer import to_device


def _are_queries(examples: Sequence[Example]) -> NDArray[np.bool_]:
    return np.array([example.part == 0 for example in examples], bool)


@dataclass(frozen=True)
class InfoNce(RowObjective):
    """A row is a query, its positive, and any negatives. Every document of the step is a candidate.

    A first pass embeds them all, and gives the loss's gradient at each embedding. The second pass
    only carries that gradient into the model, so micro-batches need nothing of each other.
    """

    width: int
    temperature: float
    metrics = ("accuracy",)

    def labels(self, examples: Sequence[Example]) -> dict[str, NDArray]:
        return super().labels(examples) | {"queries": np.flatnonzero(_are_queries(examples))}

    def notes(
        self, per_document: PerDocument, examples: Sequence[Example], training: bool
    ) -> Tensor:
        """[documents, 2 + width]: a query's loss and whether it hit, and each one's gradient."""
        states = per_document(lambda output, _: output.pooled(), self.width, with_dropout=training)
        is_query = _are_queries(examples)
        queries = to_device(np.flatnonzero(is_query), states.device)
        candidates = to_device(np.flatnonzero(~is_query), states.device)
        # A positive follows its query, and queries are not among the candidates.
        positives = queries - torch.arange(len(queries), device=states.device)
        with torch.enable_grad():
            vectors = F.normalize(states.requires_grad_(), dim=1)
            similarities = vectors.index_select(0, queries) @ vectors.index_select(0, candidates).T
            similarities = similarities / self.temperature
            losses = F.cross_entropy(similarities, positives, reduction="none")
            (gradients,) = torch.autograd.grad(losses.sum(), states)
        by_query = torch.stack([losses.detach(), similarities.argmax(1) == positives], dim=1)
        results = states.new_zeros(len(states), 2).index_copy_(0, queries, by_query)
        return torch.cat([results, gradients], dim=1).float()

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        assert batch.notes is not None
        pull = (output.pooled() * batch.notes[:, 2:]).sum()
        losses, hits = batch.notes[batch.labels["queries"], :2].unbind(1)
        return {"loss": losses + (pull - pull.detach()) / max(len(losses), 1), "accuracy": hits}


@dataclass(frozen=True)
class Reranking(RowObjective):
    """A row is a query's documents. Its label counts the positives, which come first."""

    is_listwise: bool
    metrics = ("accuracy",)  # the best-scored document is a positive

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        scores = output.pooled()[:, 0]
        losses, hits = [scores[:0]], [scores[:0] > 0]
        for row in rows_of(batch.examples):
            own, count = scores[row.start : row.stop], batch.examples[row.start].label
            positives, negatives = own[:count], own[count:]
            if self.is_listwise:  # each positive against all the negatives
                rivals = torch.cat([positives[:, None], negatives.expand(count, -1)], dim=1)
                terms = rivals.logsumexp(1) - positives
            else:
                terms = F.softplus(torch.cat([-positives, negatives]))
            losses.append(terms.mean()[None])
            hits.append(own.argmax()[None] < count)
        return {"loss": torch.cat(losses), "accuracy": torch.cat(hits)}
