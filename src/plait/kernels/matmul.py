"""A linear layer's three matmuls, in whichever library is fastest. Autograd must be off.

Inputs are [tokens, in], weights [out, in], and outputs and their gradients [tokens, out]. Given a
`total`, a matmul adds to it in place and returns it.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.table import Kernel, Operation, Target, needs_ampere

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_WORK = 1 << 24
# MKL falls to half its rate on a matrix as tall as a vocabulary, unless that is the left operand.
_TALL = 8192


class Matmuls:
    """PyTorch's own."""

    def for_one_layer(self) -> "Matmuls":
        """Return matmuls that may remember their operands, for as long as they are kept."""
        return self

    def forward(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        """Give `bias` or `total`, not both."""
        if total is None:
            return F.linear(inputs, weight, bias)
        return total.addmm_(inputs, weight.t())

    def forward_in_fp32(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.forward(inputs.float(), weight.float())

    def input_gradient(self, grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        return self.forward(grad, weight.t(), total=total)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, total: Tensor | None = None) -> Tensor:
        """It is in fp32, and so must `total` be."""
        if total is None:
            return (grad.t() @ inputs).float()
        if total.dtype == inputs.dtype:
            return total.addmm_(grad.t(), inputs)
        return total.add_(grad.t() @ inputs)


class WideningMatmuls(Matmuls):
    """Tensor cores sum in fp32, and cuBLAS can write that sum without rounding it."""

    def forward_in_fp32(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return torch.mm(inputs, weight.t(), out_dtype=torch.float32)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, total: Tensor | None = None) -> Tensor:
        if not len(inputs):
            return super().weight_gradient(grad, inputs, total)
        if total is None:
            return torch.mm(grad.t(), inputs, out_dtype=torch.float32)
        return torch.addmm(total, grad.t(), inputs, out_dtype=torch.float32, out=total)


class BlasMatmuls(Matmuls):
    def forward(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        if len(weight) <= _TALL or bias is not None or total is not None:
            return super().forward(inputs, weight, bias, total)
        return (weight @ inputs.t()).t()


class OneDnnMatmuls(BlasMatmuls):
    def forward(
        self,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        if len(inputs) * weight.numel() < _ONEDNN_MIN_WORK:
            return super().forward(inputs, weight, bias, total)
        output = _onednn_matmul(_with_round_length(inputs), weight, bias)[: len(inputs)]
        return output if total is None else total.add_(output)

    def weight_gradient(self, grad: Tensor, inputs: Tensor, total: Tensor | None = None) -> Tensor:
        if inputs.numel() * grad.shape[1] < _ONEDNN_MIN_WORK:
            return super().weight_gradient(grad, inputs, total)
        output = _onednn_matmul(_with_round_length(grad).t(), _with_round_length(inputs).t())
        return output if total is None else total.add_(output)


def _onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    # oneDNN has fast kernels for row-major and column-major operands only.
    if not right.t().is_contiguous():
        right = right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _with_round_length(rows: Tensor) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so token counts must not all differ."""
    step = max(16, 1 << max(len(rows).bit_length() - 5, 0))
    spare = -len(rows) % step
    return torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows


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


def _is_fp32(target: Target) -> bool:
    return target.dtype == torch.float32


@torch.no_grad()
def try_matmuls(matmuls: Matmuls, target: Target) -> list[Tensor]:
    inputs, weight, grad = target.random((200, 256), (384, 256), (200, 384))
    weight_grad = matmuls.weight_gradient(grad, inputs)
    return [
        matmuls.forward(inputs, weight),
        matmuls.forward_in_fp32(inputs, weight),
        matmuls.input_gradient(grad, weight),
        matmuls.weight_gradient(grad, inputs, weight_grad),
    ]


MATMULS: Operation[Matmuls] = Operation(
    "matmuls",
    fast=(
        Kernel(
            "cuBLAS with fp32 gradients",
            WideningMatmuls(),
            needs_ampere,
            applies=lambda target: not _is_fp32(target),
        ),
        Kernel(
            "oneDNN",
            OneDnnMatmuls(),
            devices=("cpu",),
            applies=lambda target: _is_fp32(target) and _onednn_beats_blas(),
        ),
        Kernel("BLAS", BlasMatmuls(), devices=("cpu",), applies=_is_fp32),
    ),
    twin=Kernel("plain", Matmuls()),
    trial=try_matmuls,
)
