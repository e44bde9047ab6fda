"""What the device's tensors hold.

Integers decide shapes, such as the rows that each expert gets, so they are computed on the CPU and
kept beside the fake tensor's storage. Everything else is unknown, and reads as 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

# Masks as large as attention's decide no shape, and would be slow to compute.
_MOST_VALUES = 1 << 22


def is_known(tensor: Tensor) -> bool:
    if not isinstance(tensor, FakeTensor):
        return True
    return _is_integer(tensor) and getattr(tensor.untyped_storage(), "values", None) is not None


def read(tensor: Tensor) -> Tensor:
    """Return a CPU tensor. Where the values are known, writing to it changes them."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    if not is_known(tensor):
        return torch.ones((), dtype=tensor.dtype).expand(tensor.shape).contiguous()
    storage: Any = tensor.untyped_storage()
    place = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(storage.values, *place)


def write(tensor: Tensor, values: Tensor) -> None:
    if not can_hold_values(tensor):
        return
    if not is_known(tensor):
        storage: Any = tensor.untyped_storage()
        storage.values = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    read(tensor).copy_(values)


def forget(tensor: Tensor) -> None:
    if is_known(tensor):
        tensor.untyped_storage().values = None  # type: ignore[attr-defined]


def can_hold_values(tensor: Tensor) -> bool:
    return _is_integer(tensor) and tensor.untyped_storage().nbytes() <= 8 * _MOST_VALUES


def on_cpu(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return read(value).clone() if isinstance(value, Tensor) else value

    return func(*tree_map(real, args), **tree_map(real, kwargs))


def follow(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: Sequence[Tensor]
) -> None:
    """Work out the integers that an op has written."""
    if not any(map(can_hold_values, outputs)):
        return
    name = func.overloadpacket.__name__
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if name == "topk":
        indices, choices = outputs[1], args[0].shape[args[2] if len(args) > 2 else -1]
        write(indices, (torch.arange(indices.numel()) % choices).view(indices.shape))
    elif name == "copy_" and is_known(args[1]):
        write(args[0], read(args[1]))
    elif name in ("new_zeros", "zeros_like", "zero_"):
        write(outputs[0], torch.zeros(()))
    elif all(map(is_known, inputs)):
        results = on_cpu(func, args, kwargs)
        for output, result in zip(outputs, tree_leaves(results), strict=False):
            if result is not None:
                write(output, result)
    else:
        for output in outputs:
            forget(output)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point()
