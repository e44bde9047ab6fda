"""One matmul for each expert, over rows that are sorted by expert.

Rows are [rows, in], and each weight is [experts, out, in]. The outputs of several weights come side
by side. An idle expert gets a zero gradient.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.matmul import Matmuls
from plait.kernels.table import Kernel, Operation, Target, with_gradients

_MULTIPLE = 8  # The kernel needs rows of a multiple of 16 bytes.


class Groups:
    def __init__(self, counts: Tensor, sizes: list[int] | None = None) -> None:
        """`counts` has each expert's rows. `sizes` are the same numbers, if the host has them."""
        self.counts, self._sizes = counts, sizes

    @cached_property
    def sizes(self) -> list[int]:
        """On a GPU this may wait for the device, which the grouped kernel avoids."""
        return self.counts.tolist() if self._sizes is None else self._sizes

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)


# The matmuls are for kernels that take one expert at a time.
GroupedLinear = Callable[[Tensor, Sequence[Tensor], Groups, Matmuls], Tensor]


def plain_linear(
    rows: Tensor, weights: Sequence[Tensor], groups: Groups, matmuls: Matmuls
) -> Tensor:
    pairs = zip(rows.split(groups.sizes), torch.cat(list(weights), dim=1), strict=True)
    return torch.cat([F.linear(part, matrix) for part, matrix in pairs])


def looped_linear(
    rows: Tensor, weights: Sequence[Tensor], groups: Groups, matmuls: Matmuls
) -> Tensor:
    sizes = groups.sizes if len(rows) else [0] * len(groups.counts)
    outputs = [_LoopedLinear.apply(rows, weight, sizes, matmuls) for weight in weights]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def grouped_linear(
    rows: Tensor,
    weights: Sequence[Tensor],
    groups: Groups,
    matmuls: Matmuls,
    zeroes_idle: bool = False,
) -> Tensor:
    if not len(rows):
        return looped_linear(rows, weights, groups, matmuls)
    return _GroupedLinear.apply(groups, zeroes_idle, rows, *weights)


def split_experts(weight: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """Like `weight.split`, but the parts' gradients are joined and widened to fp32 in one pass."""
    return [weight] if len(counts) == 1 else _SplitExperts.apply(weight, counts)


class _SplitExperts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
        ctx.shape, ctx.counts = weight.shape, counts
        return weight.split(counts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        joined = grads[0].new_empty(ctx.shape, dtype=torch.float32)
        return torch.cat(grads, out=joined), None


class _GroupedLinear(torch.autograd.Function):
    """It joins the weights again for the backward pass, since a kept copy would undo sharding."""

    @staticmethod
    def forward(ctx: Any, groups: Groups, zeroes_idle: bool, rows: Tensor, *weights: Tensor) -> Any:
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[3:]) else None, *weights)
        ctx.groups, ctx.zeroes_idle = groups, zeroes_idle
        output = F.grouped_mm(_aligned(rows), _joined(weights).mT, offs=groups.ends)
        return output[:, : sum(weight.shape[1] for weight in weights)].contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, *weights = ctx.saved_tensors
        outputs, inputs, ends = grad.shape[1], weights[0].shape[2], ctx.groups.ends
        grad, rows_grad = _aligned(grad), None
        if ctx.needs_input_grad[2]:
            rows_grad = F.grouped_mm(grad, _joined(weights), offs=ends)[:, :inputs]
        if rows is None:
            return None, None, rows_grad, *[None] * len(weights)
        joined = F.grouped_mm(grad.t(), _aligned(rows), offs=ends)[:, :outputs, :inputs]
        if ctx.zeroes_idle:
            joined.masked_fill_((ctx.groups.counts == 0)[:, None, None], 0)
        return None, None, rows_grad, *joined.split([w.shape[1] for w in weights], dim=1)


def _aligned(x: Tensor) -> Tensor:
    """Pad the channels of rows, or both sides of each expert's matrix."""
    padding = [side for n in reversed(x.shape[1:]) for side in (0, -n % _MULTIPLE)]
    return F.pad(x, padding) if any(padding) else x.contiguous()


def _joined(weights: Sequence[Tensor]) -> Tensor:
    return _aligned(weights[0] if len(weights) == 1 else torch.cat(list(weights), dim=1))


class _LoopedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, sizes: list[int], matmuls: Matmuls) -> Any:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.sizes, ctx.matmuls = sizes, matmuls
        return torch.cat(list(map(matmuls.forward, rows.split(sizes), weight)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), matmuls = ctx.saved_tensors, ctx.matmuls
        grads, rows_grad, weight_grad = grad.contiguous().split(ctx.sizes), None, None
        if ctx.needs_input_grad[0]:
            rows_grad = torch.cat(list(map(matmuls.input_gradient, grads, weight)))
        if ctx.needs_input_grad[1]:
            by_expert = map(matmuls.weight_gradient, grads, rows.split(ctx.sizes))
            weight_grad = torch.stack(list(by_expert))
        return rows_grad, weight_grad, None, None


def _lacks(target: Target, *_: Any) -> str | None:
    if target.capability[0] not in (9, 10):  # Elsewhere torch itself loops, and waits for the GPU.
        return "a Hopper or Blackwell data-centre GPU"
    return None if target.dtype == torch.bfloat16 else "--torch_dtype bfloat16"


def _trial(linear: GroupedLinear, target: Target, outputs: int, inputs: int) -> list[Tensor]:
    sizes = [0, 137, 0, 3, 64]
    groups = Groups(torch.tensor(sizes, device=target.device), sizes)
    tensors = target.random((sum(sizes), inputs), *[(len(sizes), outputs, inputs)] * 2)
    return with_gradients(lambda rows, *weights: linear(rows, weights, groups, Matmuls()), *tensors)


GROUPED_LINEAR: Operation[GroupedLinear] = Operation(
    "experts' matmuls",
    fast=(
        Kernel("grouped", grouped_linear, _lacks, applies=lambda t: t.capability[0] != 10),
        # Blackwell's kernel may leave an idle expert's gradient unwritten (pytorch#172439).
        Kernel(
            "grouped",
            partial(grouped_linear, zeroes_idle=True),
            _lacks,
            applies=lambda target: target.capability[0] == 10,
        ),
        Kernel("one for each expert", looped_linear, devices=("cpu", "cuda")),
    ),
    twin=Kernel("plain", plain_linear),
    trial=_trial,
)
