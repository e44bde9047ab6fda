"""Tensor parallelism: the way into and out of a pair of split matrices."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from plait.parallel.collectives import Group, Work, unchanged, with_backward
from plait.parallel.sharding import Split


@dataclass(frozen=True)
class TensorParallel:
    group: Group = field(default_factory=Group)
    sequence_parallel: bool = False  # between split matrices, each rank has part of the tokens

    def enter(self, x: Tensor, meanwhile: Work | None = None) -> Tensor:
        """Give every rank every token. Each then contributes part of the gradient."""
        group = self.group
        if group.size == 1:
            return x
        if self.sequence_parallel:
            return with_backward(x, group.gather, partial(group.sum_scatter, meanwhile=meanwhile))
        return with_backward(x, unchanged, partial(group.sum, meanwhile=meanwhile))

    def leave(self, x: Tensor) -> Tensor:
        """Sum the ranks' partial results."""
        if self.group.size == 1:
            return x
        if self.sequence_parallel:
            return with_backward(x, self.group.sum_scatter, self.group.gather)
        return with_backward(x, self.group.sum, unchanged)

    def share_of(self, x: Tensor) -> Tensor:
        """This rank's equal part of the tokens."""
        return x.chunk(self.group.size)[self.group.rank]

    def own_tokens(self, x: Tensor) -> Tensor:
        """The rows of a per-token tensor that this rank has after `leave`."""
        return self.share_of(x) if self.sequence_parallel else x

    def take_share(self, x: Tensor) -> Tensor:
        """From the residual stream to `share_of` its tokens, for work that needs no other token."""
        if self.group.size == 1 or self.sequence_parallel:
            return x
        return with_backward(x, self.share_of, self.group.gather)

    def join_shares(self, x: Tensor) -> Tensor:
        if self.group.size == 1 or self.sequence_parallel:
            return x
        return with_backward(x, self.group.gather, self.share_of)

    def split(self, units: int, unit_size: int = 1) -> Split:
        """This rank's share of an axis of `units` indivisible units, such as heads.

        Shares may differ by one unit, so nothing is padded. With more ranks than units,
        neighbouring ranks hold copies of the same unit.
        """
        length, copies = units * unit_size, max(1, self.group.size // units)
        return Split(length, 0, length, copies, unit_size).on(self.group.rank, self.group.size)

    def split_evenly(self, length: int) -> Split:
        """Like `split`, on the edges that GPU matrix kernels like where the length allows."""
        aligned = length % 64 == 0 and length // 64 >= 16 * self.group.size
        return self.split(length // 64, 64) if aligned else self.split(length)

    def join_vocabulary(self, summary: Tensor) -> Tensor:
        log_sums, target_logits, peaks = self.group.gather(summary[None]).unbind(1)
        return torch.stack([log_sums.logsumexp(0), target_logits.sum(0), peaks.amax(0)])
