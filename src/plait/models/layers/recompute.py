"""Selective recomputation: keep the matmuls' results, and compute the cheap steps again."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor


def forgetting(
    enabled: bool, result: Tensor, compute_again: Callable[[], Tensor]
) -> AbstractContextManager:
    """Return a block whose operations do not keep `result` for their backward pass, if enabled.

    Checkpointing the cheap step would not help, since it is the next matmul that keeps its result.
    """
    if not (enabled and torch.is_grad_enabled()):
        return nullcontext()
    forgotten, again = weakref.ref(result), cache(torch.no_grad()(compute_again))

    def pack(tensor: Tensor) -> Tensor | None:
        return None if tensor is forgotten() else tensor.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return again() if packed is None else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
