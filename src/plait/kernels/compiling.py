"""Compiles the pointwise steps between matrix products, each into one kernel.

A step is compiled on its own, beneath autograd. So it never meets a collective, a hook or a list of
document lengths, and one graph serves every layer, layout and number of tokens.
"""

import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


def has_compiler(device: torch.device) -> bool:
    if device.type == "cpu":
        return shutil.which(os.environ.get("CXX", "g++")) is not None
    has_c = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    is_recent = torch.cuda.get_device_capability(device) >= (8, 0)
    return has_c and is_recent and find_spec("triton") is not None


def run_compiled(step: Callable[..., Any], *tensors: Tensor) -> Any:
    """Every tensor's first axis is the tokens."""
    with torch.no_grad():
        if len(tensors[0]) < 2:  # torch would compile these lengths apart
            return step(*tensors)
        inputs = [tensor.contiguous().detach() for tensor in tensors]
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled(step)(*inputs)


@cache
def _compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(step, dynamic=False)
