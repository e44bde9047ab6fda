"""Linear layers that read the same input, with their LoRA adapters, as one autograd step.

Their input gradients are added up within the products, and the adapters' A act as one matrix.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.fp8 import Fp8Products
from plait.kernels.matmul import add_product, add_weight_gradient, product, weight_gradient

# Weight-gradient work that a backward pass has left for later.
Postponed = list[Callable[[], None]]


class Matrix(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]


def plain_project(inputs: Tensor, matrices: Sequence[Matrix], scale: float = 1.0) -> list[Tensor]:
    return [
        F.linear(inputs, weight if a is None or b is None else weight + scale * b @ a, bias)
        for weight, bias, a, b in matrices
    ]


def project(
    inputs: Tensor,
    matrices: Sequence[Matrix],
    scale: float = 1.0,
    postponed: Postponed | None = None,
    fp8: Fp8Products | None = None,
) -> list[Tensor]:
    """[tokens, in] to a [tokens, out] for each matrix. `scale` is the adapters'.

    With `postponed`, the backward pass only queues each weight's gradient there. Running the
    queued call adds it to `weight.grad`.
    """
    tensors = (tensor for matrix in matrices for tensor in matrix)
    return list(_Project.apply(_Options(scale, postponed, fp8), inputs, *tensors))


class _Options(NamedTuple):
    scale: float
    postponed: Postponed | None
    fp8: Fp8Products | None

    def fp8_for(self, weight: Tensor, rows: Tensor) -> Fp8Products | None:
        return self.fp8 if self.fp8 and self.fp8.suits(weight) and len(rows) else None


def _matrices(tensors: Sequence[Any]) -> list[Any]:
    size = len(Matrix._fields)
    return [Matrix(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: _Options, inputs: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        matrices, outputs, thin = _matrices(tensors), [], None
        for weight, bias, _, _ in matrices:
            fp8 = options.fp8_for(weight, inputs)
            outputs.append((fp8.forward if fp8 else product)(inputs, weight, bias))
        if adapted := [
            (m, out) for m, out in zip(matrices, outputs, strict=True) if m.a is not None
        ]:
            thin = product(inputs, torch.cat([m.a for m, _ in adapted]))  # [tokens, all ranks]
            for (matrix, output), part in zip(adapted, thin.chunk(len(adapted), 1), strict=True):
                output.addmm_(part, matrix.b.t(), alpha=options.scale)

        learns = any(needs.weight or needs.a for needs in _matrices(ctx.needs_input_grad[2:]))
        ctx.save_for_backward(inputs if learns else None, thin, *tensors)
        # Saved tensors may come back as copies; a gradient must reach the parameter itself.
        ctx.parameters, ctx.options = [matrix.weight for matrix in matrices], options
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, thin, *tensors = ctx.saved_tensors
        options, matrices, needs = ctx.options, _matrices(tensors), ctx.needs_input_grad
        inputs_grad, results = None, []
        for grad, matrix, parameter, need in zip(
            grads, matrices, ctx.parameters, _matrices(needs[2:]), strict=True
        ):
            if needs[1]:
                inputs_grad = _add_input_gradient(inputs_grad, grad, matrix.weight, options)
            weight_grad = (
                _weight_gradient(parameter, grad, inputs, options) if need.weight else None
            )
            results.append([weight_grad, grad.sum(0) if need.bias else None, None, None])

        if places := [place for place, matrix in enumerate(matrices) if matrix.a is not None]:
            # BLAS is several times faster with a thin matrix's long side contiguous.
            parts = [product(grads[p], matrices[p].b.t().contiguous()) for p in places]
            thin_grad = torch.cat(parts, dim=1).mul_(options.scale)
            if inputs_grad is not None:
                inputs_grad.addmm_(thin_grad, torch.cat([matrices[p].a for p in places]))
            if inputs is not None:
                a_grads = weight_gradient(thin_grad, inputs).chunk(len(places))
                thins = (thin * options.scale).chunk(len(places), 1)
                for place, a_grad, part in zip(places, a_grads, thins, strict=True):
                    results[place][2:] = a_grad, weight_gradient(part, grads[place]).t()
        return None, inputs_grad, *(grad for result in results for grad in result)


def _add_input_gradient(
    total: Tensor | None, grad: Tensor, weight: Tensor, options: _Options
) -> Tensor:
    if (fp8 := options.fp8_for(weight, grad)) is None:
        return add_product(total, grad, weight.t())
    part = fp8.input_gradient(grad, weight)
    return part if total is None else total.add_(part)


def _weight_gradient(
    parameter: Tensor, grad: Tensor, inputs: Tensor, options: _Options
) -> Tensor | None:
    """None if it goes to the parameter directly, now or later."""
    fp8 = options.fp8_for(parameter, grad)
    if options.postponed is not None:
        options.postponed.append(partial(_accumulate, parameter, grad, inputs, fp8))
    elif parameter.is_leaf and parameter.grad is not None:
        _accumulate(parameter, grad, inputs, fp8)
    else:
        return (fp8.weight_gradient if fp8 else weight_gradient)(grad, inputs)
    return None


@torch.no_grad()
def _accumulate(parameter: Tensor, grad: Tensor, inputs: Tensor, fp8: Fp8Products | None) -> None:
    if fp8 is None:
        parameter.grad = add_weight_gradient(parameter.grad, grad, inputs)
    elif parameter.grad is None:
        parameter.grad = fp8.weight_gradient(grad, inputs).float()
    else:
        parameter.grad += fp8.weight_gradient(grad, inputs)
