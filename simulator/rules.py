"""What CUDA's kernels demand of their arguments, and torch's fake tensors let pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes


class CudaError(RuntimeError):
    """A real GPU would refuse the call."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise CudaError(message)


def is_aligned(matrix: Tensor) -> bool:
    """Tensor cores need each row, or each column, to start on a multiple of 16 bytes."""
    steps = (matrix.storage_offset(), max(matrix.stride()[-2:]))
    return all(step * matrix.element_size() % _ALIGNMENT == 0 for step in steps)


def check(name: str, args: Sequence[Any]) -> None:
    if name in ("mm", "bmm", "addmm", "addmm_"):
        left, right = args[1:3] if "add" in name else args[:2]
        require(left.dtype == right.dtype, f"{name} of {left.dtype} and {right.dtype}")
    elif name == "_grouped_mm":
        _check_grouped_matmul(*args[:3])
    elif name in ("_fused_adamw_", "_fused_sgd_"):
        lists = [tensors for tensors in args[: 4 if "adam" in name else 3] if tensors]
        for tensors in zip(*lists, strict=True):
            require(len(set(map(_layout, tensors))) == 1, f"{name} needs tensors of one layout")
    elif name in ("_varlen_attn", "_flash_attention_forward"):
        check_flash_attention(*args[:4])


def check_flash_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> None:
    require(q.dtype == k.dtype == v.dtype and q.element_size() == 2, "attention needs 16 bits")
    require(q.shape[-1] % 8 == 0 and q.shape[-1] <= 256, f"a head size of {q.shape[-1]}")
    require(all(x.stride(-1) == 1 for x in (q, k, v)), "a head's channels must be contiguous")
    require(q.shape[1] % k.shape[1] == 0, "the key heads must divide the query heads")
    require(offsets.dtype == torch.int32 and offsets.is_cuda, "offsets must be int32 on the GPU")


def _check_grouped_matmul(left: Tensor, right: Tensor, ends: Tensor) -> None:
    require(left.dtype == right.dtype == torch.bfloat16, "the grouped kernel needs bf16")
    require(ends.dtype == torch.int32 and ends.is_contiguous(), "offsets must be dense int32")
    for matrix in (left, right):
        is_dense = min(matrix.stride()[-2:]) == 1
        require(is_dense and is_aligned(matrix), f"a grouped matmul's strides: {matrix.stride()}")
    if right.ndim == 3:
        require(len(ends) == len(right), f"{len(ends)} offsets for {len(right)} matrices")
    else:  # In any other layout, each group of a weight gradient would need an aligned size.
        require(left.stride(0) == right.stride(1) == 1, "the groups must lie along the slow axis")


def _layout(tensor: Tensor) -> tuple:
    strides = tuple(step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    return tensor.shape, tensor.dtype, tensor.device, strides
