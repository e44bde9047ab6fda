"""Selective recomputation: keep the matmuls' results, and compute the cheap steps again."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor


def forgetting(
    enabled: bool, *results: tuple[Tensor, Callable[[], Tensor]]
) -> AbstractContextManager:
    """Return a block whose operations keep none of these results, nor views of them, if enabled.

    Each comes with a call that computes it again for the backward pass. Checkpointing that step
    would not help, since it is the next kernel that keeps the result.
    """
    if not (enabled and torch.is_grad_enabled()):
        return nullcontext()
    forgotten = [(weakref.ref(result), cache(torch.no_grad()(again))) for result, again in results]

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        for result, again in forgotten:
            if tensor is result():
                return again
            if tensor._base is not None and tensor._base is result():
                return _view_like(tensor, again)
        kept = tensor.detach()
        return lambda: kept

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda get: get())


def _view_like(view: Tensor, get_base: Callable[[], Tensor]) -> Callable[[], Tensor]:
    shape, strides, offset = view.shape, view.stride(), view.storage_offset()
    return lambda: get_base().as_strided(shape, strides, offset)
