"""RMS norm, rotary embedding and SwiGLU, with backward passes that keep only their inputs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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
        inverse = x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        normal = x * inverse
        agreement = grad * normal
        along = (agreement @ weight).unsqueeze(-1).div_(len(weight))
        x_grad = (grad * weight).addcmul_(normal, along, value=-1).mul_(inverse)
        weight_grad = agreement.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        return x_grad, weight_grad, None


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = _halves(x, cos.shape[-1])
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _halves(x: Tensor, half: int) -> tuple[Tensor, ...]:
    return x.split([half, half, x.shape[-1] - 2 * half], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns channel i with channel i + half. Channels past 2 × half stay as they are."""
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, direction=-1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    output = torch.empty_like(x, memory_format=torch.contiguous_format)
    first, second, rest = _halves(x, cos.shape[-1])
    new_first, new_second, new_rest = _halves(output, cos.shape[-1])
    new_rest.copy_(rest)
    torch.mul(first, cos, out=new_first).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=new_second).addcmul_(first, sin, value=direction)
    return output


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGlu.apply(gate, up)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
