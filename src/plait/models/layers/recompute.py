"""Selective recomputation: keep the matrix products, and compute the cheap steps again."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


@contextmanager
def forgettable(
    enabled: bool, function: Callable[..., Tensor], *inputs: Tensor
) -> Iterator[Tensor]:
    """Yields `function(*inputs)`. If enabled, operations in the block do not keep that tensor.

    Checkpointing alone would not help: the next product would save the result for its own backward.
    """
    if not (enabled and torch.is_grad_enabled()):
        yield function(*inputs)
        return

    @cache
    @torch.no_grad()
    def again() -> Tensor:
        return function(*inputs)

    def pack(tensor: Tensor) -> Tensor | None:
        return None if tensor is result_ref() else tensor.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return again() if packed is None else packed

    result = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    result_ref = weakref.ref(result)
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield result
