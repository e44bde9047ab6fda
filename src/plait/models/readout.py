"""What objectives see of the model: its final states, through its head."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from plait.batch import Microbatch
from plait.kernels import cross_entropy as kernel
from plait.models.layers.context import BuildContext
from plait.models.layers.vocabulary import TokenMatrix
from plait.parallel.collectives import unchanged, with_backward
from plait.parallel.sharding import Init, ParameterSpec, declare


class ScoreHead(nn.Module):
    """A few outputs for each document, in place of the vocabulary."""

    weight: nn.Parameter

    def __init__(self, context: BuildContext, scores: int) -> None:
        super().__init__()
        axes = (scores, context.hidden_size)
        declare(self, "weight", ParameterSpec(axes, Init(std=context.init_std)))


def loss_options(head: TokenMatrix, context: BuildContext) -> kernel.Options:
    tp, device = context.tp, context.kernels.target.device
    return kernel.Options(
        context.matmuls,
        context.kernels.choose(kernel.SOFTMAX, len(head.weight)),
        kernel.default_chunk_tokens(head.rows.length // tp.group.size, device),
        tp.join_vocabulary if tp.group.size > 1 else None,
        kernel.ALIGNMENTS[device.type],
    )


@dataclass(frozen=True)
class Readout:
    """It is valid during the forward pass only. See `objectives.objective.Output`."""

    states: Tensor  # [tokens, hidden], after `TensorParallel.enter`
    batch: Microbatch
    head: TokenMatrix | ScoreHead | None
    context: BuildContext
    logit_scale: float
    loss: kernel.Options | None  # for a head of tokens
    trains_head: bool = True
    ahead: tuple["Readout", ...] = ()

    @property
    def reports_documents(self) -> bool:
        return self.context.cp.rank == 0

    def cross_entropy(self, weights: Tensor) -> kernel.CrossEntropy:
        return kernel.cross_entropy(**self._for_kernel(), weights=weights)

    def log_probs(self) -> Tensor:
        return kernel.log_probs(**self._for_kernel())

    def logits(self, at: Tensor) -> Tensor:
        """[len(at), this rank's part of the vocabulary], for generation."""
        assert self.head is not None
        return F.linear(self._scaled_states(at), self.head.weight).float()

    def sum_by_document(self, values: Tensor) -> Tensor:
        return self._by_document(values, self.batch.supervised)

    def pooled(self) -> Tensor:
        ranks = self.context.tp.group.size
        last = self.states.index_select(0, self.batch.last)
        # Entering sums the TP ranks' gradients, and here each rank computes the whole of it.
        last = with_backward(last, unchanged, lambda grad: grad / ranks).float()
        if isinstance(self.head, ScoreHead):
            last = F.linear(last, self.head.weight.float())
        return self._by_document(last, self.batch.last)

    def _by_document(self, values: Tensor, at: Tensor) -> Tensor:
        sums = values.new_zeros(len(self.batch.examples), *values.shape[1:])
        sums = sums.index_add(0, self.batch.documents[at], values)
        return with_backward(sums, self.context.cp.sum, unchanged)

    def _for_kernel(self) -> dict[str, Any]:
        head = self.head
        assert isinstance(head, TokenMatrix)
        return {
            "hidden": self._scaled_states(self.batch.supervised),
            "head": head.weight if self.trains_head else head.weight.detach(),
            "targets": self.batch.targets - head.rows.start,
            "options": self.loss,
        }

    def _scaled_states(self, at: Tensor) -> Tensor:
        states = self.states.index_select(0, at)
        return states if self.logit_scale == 1 else states * self.logit_scale
