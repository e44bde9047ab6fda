"""One matrix product for each expert, over rows that are sorted by expert."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.matmul import product, weight_gradient


@dataclass(frozen=True)
class Groups:
    counts: Tensor  # [experts] rows of each, which may be none

    @cached_property
    def sizes(self) -> list[int]:
        """On a GPU this waits for the device, which the grouped kernel avoids."""
        return self.counts.tolist()

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)


def plain_grouped_linear(inputs: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    pairs = zip(inputs.split(groups.sizes), weight.unbind(), strict=True)
    return torch.cat([F.linear(rows, matrix) for rows, matrix in pairs])


def grouped_linear(inputs: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """[rows, in] and [experts, out, in] give [rows, out]. An idle expert gets a zero gradient."""
    has_kernel = (
        inputs.is_cuda
        and inputs.dtype == torch.bfloat16
        and len(inputs) > 0
        and weight.shape[1] % 8 == weight.shape[2] % 8 == 0  # rows of a multiple of 16 bytes
    )
    if has_kernel:
        return torch_grouped_linear(inputs, weight, groups)
    return _GroupedLinear.apply(inputs, weight, groups.sizes)


def torch_grouped_linear(inputs: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    return F.grouped_mm(inputs, weight.transpose(1, 2), offs=groups.ends)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        ctx.sizes = sizes
        return _each_product(inputs, weight, sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        inputs, weight = ctx.saved_tensors
        inputs_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            inputs_grad = _each_product(grad, weight.transpose(1, 2), ctx.sizes)
        if ctx.needs_input_grad[1]:
            pairs = zip(grad.split(ctx.sizes), inputs.split(ctx.sizes), strict=True)
            weight_grad = torch.stack([weight_gradient(*pair) for pair in pairs])
        return inputs_grad, weight_grad, None


def _each_product(inputs: Tensor, weight: Tensor, sizes: list[int]) -> Tensor:
    pairs = zip(inputs.split(sizes), weight, strict=True)
    return torch.cat([product(rows, matrix) for rows, matrix in pairs])
