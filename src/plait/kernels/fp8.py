"""Matrix products in FP8. Each operand is scaled by its present largest value."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.compiling import run_compiled

_MULTIPLE = 16  # of the sizes that the kernel takes


@dataclass(frozen=True)
class Fp8Products:
    hybrid: bool  # gradients take e5m2, with more range and less precision
    compiled: bool = False

    @staticmethod
    def suits(weight: Tensor) -> bool:
        return all(length % _MULTIPLE == 0 for length in weight.shape)

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = _product(*self._narrow(inputs), *self._narrow(weight), inputs.dtype)
        return output if bias is None else output.add_(bias)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        matrix, scale = self._narrow(weight)
        return _product(*self._narrow(grad, self.hybrid), matrix.t(), scale, grad.dtype)

    def weight_gradient(self, grad: Tensor, inputs: Tensor) -> Tensor:
        if spare := -len(grad) % _MULTIPLE:
            grad, inputs = (F.pad(x, (0, 0, 0, spare)) for x in (grad, inputs))
        left, left_scale = self._narrow(grad, self.hybrid)
        right, right_scale = self._narrow(inputs)
        return _product(left.t(), left_scale, right.t(), right_scale, grad.dtype)

    def _narrow(self, x: Tensor, wide_range: bool = False) -> tuple[Tensor, Tensor]:
        step = _to_e5m2 if wide_range else _to_e4m3
        return run_compiled(step, x) if self.compiled else step(x)


def _scaled(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = x.abs().amax().float().clamp(min=1e-30) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale


def _to_e4m3(x: Tensor) -> tuple[Tensor, Tensor]:
    return _scaled(x, torch.float8_e4m3fn)


def _to_e5m2(x: Tensor) -> tuple[Tensor, Tensor]:
    return _scaled(x, torch.float8_e5m2)


def _product(
    rows: Tensor, rows_scale: Tensor, matrix: Tensor, matrix_scale: Tensor, dtype: torch.dtype
) -> Tensor:
    """[m, k] and [n, k] give [m, n]. The kernel wants both contiguous along k."""
    left, right = rows.contiguous(), matrix.contiguous().t()
    return torch._scaled_mm(left, right, rows_scale, matrix_scale, out_dtype=dtype)
