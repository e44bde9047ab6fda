"""Embedding models and rerankers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.batch import Microbatch, Sample, rows_of
from plait.objectives.documents import RowObjective
from plait.objectives.objective import Model, Output, relabelled


@dataclass(frozen=True)
class InfoNce(RowObjective):
    """A row is a query, its positive, and any negatives. Every document of the step is a candidate.

    A first pass embeds them all, and gives the loss's gradient at each embedding. The second pass
    only carries that gradient into the model, so micro-batches need nothing of each other.
    """

    width: int
    temperature: float
    metrics = ("accuracy",)

    def prepare(self, model: Model, samples: Sequence[Sample], training: bool) -> Sequence[Sample]:
        states = model.per_document(
            samples, lambda output, _: output.pooled(), self.width, with_dropout=training
        )
        is_query = states.new_tensor([e.part == 0 for sample in samples for e in sample]).bool()
        # A positive follows its query, and queries are not among the candidates.
        queries = is_query.nonzero()[:, 0]
        positives = queries - torch.arange(len(queries), device=states.device)
        with torch.enable_grad():
            vectors = F.normalize(states.requires_grad_(), dim=1)
            similarities = vectors[is_query] @ vectors[~is_query].T / self.temperature
            losses = F.cross_entropy(similarities, positives, reduction="none")
            (gradients,) = torch.autograd.grad(losses.sum(), states)
        results = states.new_zeros(len(states), 2)
        results[queries] = torch.stack([losses.detach(), similarities.argmax(1) == positives], 1)
        return relabelled(samples, torch.cat([results, gradients], dim=1).float().unbind())

    def per_row(self, output: Output, batch: Microbatch) -> Mapping[str, Tensor]:
        states = output.pooled()
        labels = [example.label for example in batch.examples]
        known = torch.stack(labels) if labels else states.new_zeros(0, 2 + self.width)
        pull = (states * known[:, 2:]).sum()
        losses, hits = known[[row.start for row in rows_of(batch.examples)], :2].unbind(1)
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
