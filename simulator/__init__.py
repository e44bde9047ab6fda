"""A simulated H100, on which Plait's CUDA branches run unchanged on any machine.

    with simulated_gpu(gpus=8, rank=3) as gpu:
        engine = build_engine(gpu, folder, micro_batch_tokens=8192)
        with gpu.tracing() as trace:
            engine.forward_backward(samples, objective)
    print(trace.seconds, trace.ops, trace.syncs, trace.collectives)

Inside the block, `Trainer(config).train()` and the command line work too. With `--nproc_per_node`,
they run as the one simulated rank. `python -m simulator sft ...` does that from a shell.

A trace proves shapes, dtypes, devices, strides, syncs and the order of collectives. It proves no
value and no stream race, and its times are estimates: see `prices`. Floats have no values, and
read as 1. Integers do, where they follow from the host's; a top-k spreads its choices evenly.
"""

from simulator.gpu import Gpu, simulated_gpu
from simulator.jobs import build_engine, random_samples
from simulator.trace import Op, Trace

__all__ = ["Gpu", "Op", "Trace", "build_engine", "random_samples", "simulated_gpu"]
