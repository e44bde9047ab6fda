"""Matrix products, and the linear layer built on them."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.fp8 import Fp8Products

# Weight-gradient work that a backward pass has left for later.
Postponed = list[Callable[[], None]]

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_WORK = 1 << 24


@cache
def _onednn_beats_blas() -> bool:
    """PyTorch's BLAS is MKL, which does not use an AMD processor's AVX-512."""
    cpuinfo = Path("/proc/cpuinfo")
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpuinfo.exists()
        and "AuthenticAMD" in cpuinfo.read_text()
    )


def _suits_onednn(rows: Tensor, outputs: int) -> bool:
    return (
        rows.is_cpu
        and rows.dtype == torch.float32
        and rows.numel() * outputs >= _ONEDNN_MIN_WORK
        and _onednn_beats_blas()
    )


def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN has fast kernels for row-major and column-major operands only.
    if not right.t().is_contiguous():
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _with_round_length(rows: Tensor) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so token counts must not all differ."""
    step = max(16, 1 << max(len(rows).bit_length() - 5, 0))
    spare = -len(rows) % step
    return torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows


def product(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """[tokens, in] and [out, in] give [tokens, out]. For use where autograd is off."""
    if _suits_onednn(rows, len(matrix)):
        return _onednn_product(_with_round_length(rows), matrix, bias)[: len(rows)]
    return F.linear(rows, matrix, bias)


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    """[tokens, out] and [tokens, in] give [out, in]."""
    if _suits_onednn(inputs, output_grad.shape[1]):
        return _onednn_product(_with_round_length(output_grad).t(), _with_round_length(inputs).t())
    return output_grad.t() @ inputs


def add_weight_gradient(total: Tensor | None, output_grad: Tensor, inputs: Tensor) -> Tensor:
    """Into `total` if there is one, and where possible within the product itself."""
    if total is None:
        return weight_gradient(output_grad, inputs).float()
    if total.dtype != inputs.dtype or _suits_onednn(inputs, output_grad.shape[1]):
        return total.add_(weight_gradient(output_grad, inputs))
    return total.addmm_(output_grad.t(), inputs)


def plain_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(inputs, weight, bias)


class _Products:
    """A linear layer's three products, in its own dtype."""

    forward = staticmethod(product)
    weight_gradient = staticmethod(weight_gradient)

    @staticmethod
    def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
        return product(grad, weight.t())


def linear(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    postponed: Postponed | None = None,
    fp8: Fp8Products | None = None,
) -> Tensor:
    """[tokens, in] to [tokens, out].

    With `postponed`, the backward pass only queues the weight's gradient there. Running the
    queued call adds it to `weight.grad`.
    """
    if fp8 is not None and fp8.suits(weight) and len(inputs):
        return _Linear.apply(inputs, weight, bias, postponed, fp8)
    if postponed is None and not (_adds_in_place(weight) or _suits_onednn(inputs, len(weight))):
        return F.linear(inputs, weight, bias)
    return _Linear.apply(inputs, weight, bias, postponed, _Products())


def _adds_in_place(weight: Tensor) -> bool:
    """Whether a later micro-batch's product can add to the gradient of the earlier ones."""
    return weight.is_leaf and weight.requires_grad and weight.dtype == torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        postponed: Postponed | None,
        products: _Products | Fp8Products,
    ) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        # Saved tensors may come back as copies; the gradient must reach the parameter itself.
        ctx.parameter, ctx.postponed, ctx.products = weight, postponed, products
        return products.forward(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), parameter, products = ctx.saved_tensors, ctx.parameter, ctx.products
        needs_inputs, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        if needs_weight and ctx.postponed is not None:
            ctx.postponed.append(partial(_accumulate, parameter, products, grad, inputs))
            needs_weight = False
        elif (
            _adds_in_place(parameter)
            and parameter.grad is not None
            and isinstance(products, _Products)
        ):
            add_weight_gradient(parameter.grad, grad, inputs)
            needs_weight = False
        return (
            products.input_gradient(grad, weight) if needs_inputs else None,
            products.weight_gradient(grad, inputs) if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
            None,
        )


@torch.no_grad()
def _accumulate(
    parameter: Tensor, products: _Products | Fp8Products, output_grad: Tensor, inputs: Tensor
) -> None:
    grad = products.weight_gradient(output_grad, inputs)
    if parameter.grad is None:
        parameter.grad = grad.to(parameter.grad_dtype)
    else:
        parameter.grad += grad
