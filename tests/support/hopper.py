"""Compiles Triton kernels for an H100, on any machine, instead of launching them.

The stand-in for the driver holds for the whole process, so each use takes a process of its own.
"""

import os
from types import SimpleNamespace
from typing import NamedTuple

import torch

SHARED_BYTES = 232_448  # the most that one block may have


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    uses_wgmma: bool


def pretend_to_have_an_h100(*, compiles=True):
    """Return a list that grows by each kernel that Triton compiles, or by its name only."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    properties = {"max_shared_mem": SHARED_BYTES, "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_capability = lambda *_: (9, 0)

    # Nothing can be timed, so the tuner takes the first tile with the four warps that wgmma needs.
    Autotuner._bench = lambda *_, config, **__: int(config.num_warps < 4)
    os.environ["FLA_CACHE_RESULTS"] = "0"

    plain_run, plain_compile, kernels = JITFunction.run, JITFunction._do_compile, []

    def compile_and_record(function, key, signature, device, *rest):
        if compiles:
            kernel = plain_compile(function, key, signature, device, *rest)
            kernels.append(
                Compiled(kernel.name, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"])
            )
        else:
            function.device_caches[device][0][key] = "seen"
            kernels.append(function.__name__)

    JITFunction._do_compile = compile_and_record
    JITFunction.run = lambda *args, **kwargs: plain_run(*args, **kwargs | {"warmup": True})
    return kernels
