"""Stand-ins for the launches of fla-core's Triton kernels.

All of fla's Python runs as it is. So its own code checks the arguments, allocates the results,
keeps tensors for the backward pass, waits for the device and decides how many kernels there are.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from plait.kernels import recurrence
from simulator import rules
from simulator.prices import Price, size_of

if TYPE_CHECKING:
    from simulator.gpu import Gpu

KIND = "delta rule"

# A layer of Qwen3.5-4B at 8,192 tokens is assumed to take 3.5 ms in these kernels, forward and
# backward. Each launch takes its share of that, by the bytes of its arguments, of 4.7 GB in all.
_SECONDS_PER_BYTE = 3.5e-3 / 4.7e9

if torch.cuda.is_available():  # fla remembers the GPU that it sees first, so it must see this one.
    with suppress(ImportError):
        import_module("fla.ops")


def install(gpu: "Gpu") -> None:
    if find_spec("triton") is None:
        return
    from triton.runtime.jit import KernelInterface

    with_grid = KernelInterface.__getitem__

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        function = kernel
        while isinstance(function, KernelInterface):  # tuners and heuristics wrap the kernel
            function = function.fn
        if not function.__module__.startswith("fla."):
            return with_grid(kernel, grid)
        return lambda *args, **kwargs: _launch(gpu, function, args, kwargs)

    gpu.replace(KernelInterface, "__getitem__", launcher)


def hide(gpu: "Gpu") -> None:
    """Make Plait find no fla-core."""
    gpu.replace(recurrence, "_version_of_fla", lambda: TorchVersion("0"))


def _launch(gpu: "Gpu", kernel: Callable[..., None], args: tuple, kwargs: dict[str, Any]) -> None:
    kwargs.pop("num_warps", None)
    arguments = inspect.signature(kernel).bind_partial(*args, **kwargs).arguments
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    for name, tensor in tensors.items():
        rules.require(tensor.is_cuda, f"{kernel.__name__} is given a CPU tensor as {name}")
    price = Price(KIND, size_of(tensors.values()) * _SECONDS_PER_BYTE)
    gpu.launch(kernel.__name__, price, list(tensors.values()))
