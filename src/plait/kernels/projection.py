"""Linear layers that read the same input, with their LoRA adapters, as one autograd step.

Sums are taken within the matmuls, and the adapters' A act as one matrix.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.matmul import Matmuls

# Weight-gradient work that a backward pass has left for later.
Postponed = list[Callable[[], None]]


class Matrix(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    a: Tensor | None = None  # [rank, in]
    b: Tensor | None = None  # [out, rank]


class Options(NamedTuple):
    matmuls: Matmuls  # for the adapters
    base_matmuls: Matmuls  # for the weights, which may be in FP8
    scale: float = 1.0  # the adapters'
    # If given, the backward pass only queues each weight's gradient here. Running the queued call
    # adds it to `weight.grad`.
    postponed: Postponed | None = None


def plain_project(inputs: Tensor, matrices: Sequence[Matrix], scale: float = 1.0) -> list[Tensor]:
    return [
        F.linear(inputs, weight if a is None or b is None else weight + scale * b @ a, bias)
        for weight, bias, a, b in matrices
    ]


def project(inputs: Tensor, matrices: Sequence[Matrix], options: Options) -> list[Tensor]:
    """[tokens, in] to a [tokens, out] for each matrix."""
    tensors = (tensor for matrix in matrices for tensor in matrix)
    return list(_Project.apply(options, inputs, *tensors))


def project_to_fp32(inputs: Tensor, weight: Tensor, matmuls: Matmuls) -> Tensor:
    """Like `F.linear` on fp32 copies of both, which it does not keep."""
    return _ProjectToFp32.apply(inputs, weight, matmuls)


def _matrices(tensors: Sequence[Any]) -> list[Any]:
    size = len(Matrix._fields)
    return [Matrix(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, inputs: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        matrices, matmuls = _matrices(tensors), options.matmuls
        thin, parts = None, []
        if downs := [matrix.a for matrix in matrices if matrix.a is not None]:
            thin = matmuls.forward(inputs, _joined(downs)).mul_(options.scale)  # [tokens, ranks]
            parts = list(thin.chunk(len(downs), dim=1))
        base, outputs = options.base_matmuls.for_one_layer(), []
        for weight, bias, a, b in matrices:
            if a is None:
                outputs.append(base.forward(inputs, weight, bias))
            elif inputs.is_cpu:  # The output is still in the cache for the adapter to add to.
                output = base.forward(inputs, weight, bias)
                outputs.append(matmuls.forward(parts.pop(0), b, total=output))
            else:  # Only the large matmul has the time to read the other's result.
                update = matmuls.forward(parts.pop(0), b, bias)
                outputs.append(base.forward(inputs, weight, total=update))

        learns = any(needs.weight or needs.a for needs in _matrices(ctx.needs_input_grad[2:]))
        ctx.save_for_backward(inputs if learns else None, thin, *tensors)
        # Saved tensors may come back as copies; a gradient must reach the parameter itself.
        ctx.parameters, ctx.options = [matrix.weight for matrix in matrices], options
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, thin, *tensors = ctx.saved_tensors
        options, matrices, needs = ctx.options, _matrices(tensors), ctx.needs_input_grad
        matmuls, base = options.matmuls, options.base_matmuls.for_one_layer()
        inputs_grad = None
        results: list[list[Tensor | None]] = [[None] * len(Matrix._fields) for _ in matrices]

        if places := [place for place, matrix in enumerate(matrices) if matrix.a is not None]:
            # BLAS is several times faster with a thin matrix's long side contiguous.
            parts = [matmuls.forward(grads[p], matrices[p].b.t().contiguous()) for p in places]
            thin_grad = _joined(parts, dim=1).mul_(options.scale)
            if needs[1]:
                downs = _joined([matrices[place].a for place in places])
                inputs_grad = matmuls.input_gradient(thin_grad, downs)
            if inputs is not None:
                a_grads = matmuls.weight_gradient(thin_grad, inputs).chunk(len(places))
                thins = thin.chunk(len(places), dim=1)
                for place, a_grad, part in zip(places, a_grads, thins, strict=True):
                    results[place][2:] = a_grad, matmuls.weight_gradient(part, grads[place]).t()

        for grad, matrix, parameter, need, result in zip(
            grads, matrices, ctx.parameters, _matrices(needs[2:]), results, strict=True
        ):
            if needs[1]:
                inputs_grad = base.input_gradient(grad, matrix.weight, inputs_grad)
            if need.weight:
                result[0] = _weight_gradient(parameter, grad, inputs, base, options.postponed)
            if need.bias:
                result[1] = grad.sum(0)
        return None, inputs_grad, *(grad for result in results for grad in result)


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _weight_gradient(
    parameter: Tensor, grad: Tensor, inputs: Tensor, matmuls: Matmuls, postponed: Postponed | None
) -> Tensor | None:
    """Return None if it goes to the parameter directly, now or later."""
    if postponed is not None:
        postponed.append(partial(_accumulate, parameter, grad, inputs, matmuls))
    elif parameter.is_leaf and parameter.grad is not None:
        _accumulate(parameter, grad, inputs, matmuls)
    else:
        return matmuls.weight_gradient(grad, inputs)
    return None


@torch.no_grad()
def _accumulate(parameter: Tensor, grad: Tensor, inputs: Tensor, matmuls: Matmuls) -> None:
    parameter.grad = matmuls.weight_gradient(grad, inputs, parameter.grad)


class _ProjectToFp32(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, matmuls: Matmuls) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.matmuls = matmuls
        return matmuls.forward_in_fp32(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (inputs, weight), matmuls = ctx.saved_tensors, ctx.matmuls
        grad, needs = grad.to(inputs.dtype), ctx.needs_input_grad
        inputs_grad = matmuls.input_gradient(grad, weight) if needs[0] else None
        return inputs_grad, matmuls.weight_gradient(grad, inputs) if needs[1] else None, None
