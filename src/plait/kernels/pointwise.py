"""RMS norm, rotary embedding and SwiGLU, with backward passes that keep only their inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.compiling import run_compiled


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last axis."""
    if x.is_cpu and x.dtype == weight.dtype == torch.float32:
        return _RmsNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)  # one fused kernel on CUDA


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        agreement = grad * x
        along = (agreement @ weight).unsqueeze(-1).mul_(inverse.square()).div_(len(weight))
        x_grad = (grad * weight).addcmul_(x, along, value=-1).mul_(inverse)
        if not ctx.needs_input_grad[1]:
            return x_grad, None, None
        return x_grad, agreement.mul_(inverse).sum_to_size(weight.shape), None


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = _halves(x, cos.shape[-1])
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _halves(x: Tensor, half: int) -> tuple[Tensor, ...]:
    return x.split([half, half, x.shape[-1] - 2 * half], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, compiled: bool = False) -> Tensor:
    """Turns channel i with channel i + half. Channels past 2 × half stay as they are."""
    return _Rotate.apply(x, cos, sin, compiled)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, compiled: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.compiled = compiled
        return run_compiled(plain_rotate, x, cos, sin) if compiled else _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        if ctx.compiled:
            return run_compiled(_plain_rotate_back, grad, cos, sin), None, None, None
        return _turn(grad, cos, sin, direction=-1), None, None, None


def _plain_rotate_back(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return plain_rotate(x, cos, -sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    first, second, rest = _halves(x, cos.shape[-1])
    new_first, new_second, new_rest = _halves(output, cos.shape[-1])
    new_rest.copy_(rest)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=direction)
    return output


def plain_swiglu(gate: Tensor, up: Tensor, scales: Tensor | None = None) -> Tensor:
    output = F.silu(gate) * up
    return output if scales is None else output * scales[:, None].to(gate.dtype)


def swiglu(
    gate: Tensor, up: Tensor, scales: Tensor | None = None, compiled: bool = False
) -> Tensor:
    """`scales` has a factor for each token."""
    return _SwiGlu.apply(compiled, gate, up, *(() if scales is None else (scales,)))


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compiled: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.compiled = compiled
        return run_compiled(_swiglu, *inputs) if compiled else _swiglu(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (grad, *ctx.saved_tensors)
        return None, *(
            run_compiled(_swiglu_back, *inputs) if ctx.compiled else _swiglu_back(*inputs)
        )


def _swiglu(gate: Tensor, up: Tensor, scales: Tensor | None = None) -> Tensor:
    output = F.silu(gate).mul_(up)
    return output if scales is None else output.mul_(scales[:, None])


def _swiglu_back(
    grad: Tensor, gate: Tensor, up: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, ...]:
    gate_grad, up_grad = torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
    if scales is None:
        return gate_grad, up_grad
    scales_grad = (up_grad * up).sum(1, dtype=scales.dtype)
    return gate_grad.mul_(scales[:, None]), up_grad.mul_(scales[:, None]), scales_grad
