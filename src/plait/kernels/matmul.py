"""Matrix products, in whichever library is faster. They are for use where autograd is off."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_WORK = 1 << 24
# MKL falls to two thirds of its rate on a matrix as tall as a vocabulary, unless it comes in tiles.
_TALL, _TILE = 8192, 1024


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


@cache
def _widens_in_products(device: torch.device) -> bool:
    """Whether a product of 16-bit matrices can add to an fp32 one."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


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
    """[tokens, in] and [out, in] give [tokens, out]."""
    if _suits_onednn(rows, len(matrix)):
        return _onednn_product(_with_round_length(rows), matrix, bias)[: len(rows)]
    if rows.is_cpu and rows.dtype == torch.float32 and len(matrix) > _TALL and bias is None:
        return _tiled_product(rows, matrix)
    return F.linear(rows, matrix, bias)


def _tiled_product(rows: Tensor, matrix: Tensor) -> Tensor:
    output = rows.new_empty(len(rows), len(matrix))
    for tile, columns in zip(matrix.split(_TILE), output.split(_TILE, dim=1), strict=True):
        torch.mm(rows, tile.t(), out=columns)
    return output


def add_product(total: Tensor | None, rows: Tensor, matrix: Tensor) -> Tensor:
    """Into `total` if there is one, and where possible within the product itself."""
    if total is None:
        return product(rows, matrix)
    if _suits_onednn(rows, len(matrix)):
        return total.add_(product(rows, matrix))
    return total.addmm_(rows, matrix.t())


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    """[tokens, out] and [tokens, in] give [out, in]."""
    if _suits_onednn(inputs, output_grad.shape[1]):
        return _onednn_product(_with_round_length(output_grad).t(), _with_round_length(inputs).t())
    return output_grad.t() @ inputs


def add_weight_gradient(total: Tensor | None, output_grad: Tensor, inputs: Tensor) -> Tensor:
    """Like `add_product`, and in fp32."""
    if total is None:
        return weight_gradient(output_grad, inputs).float()
    if total.dtype != inputs.dtype and len(inputs) and _widens_in_products(inputs.device):
        return torch.addmm(total, output_grad.t(), inputs, out_dtype=total.dtype, out=total)
    if total.dtype != inputs.dtype or _suits_onednn(inputs, output_grad.shape[1]):
        return total.add_(weight_gradient(output_grad, inputs))
    return total.addmm_(output_grad.t(), inputs)
