"""Plans for the run that is about to start, and explains it when memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from plait.config import Config
from plait.config.base import spell
from plait.data import Data
from plait.data.packing import lengths_of
from plait.errors import PlaitError
from plait.kernels.recurrence import DELTA_RULE
from plait.kernels.table import KernelTable
from plait.models.blueprint import Blueprint
from plait.models.layers.delta_net import DeltaNetSpec
from plait.parallel.world import World
from plait.train import devices
from plait.train.placement import Placement
from plait.train.planning.job import Job, Machine
from plait.train.planning.memory import GIB, estimate_memory
from plait.train.planning.search import find_options, given_in

_SIZES = (
    "tensor_model_parallel_size",
    "sequence_parallel",
    "context_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
)


def job_here(
    world: World, config: Config, blueprint: Blueprint, dtype: torch.dtype, data: Data | None
) -> Job:
    """The same on every rank."""
    ranks_here = max(world.gather(world.local_size))
    memory = min(world.gather(devices.memory_bytes(world.device, ranks_here)))
    memory_allowed = config.gpu_memory * GIB if config.gpu_memory else memory
    has_fla = all(
        world.gather(_runs_fla(blueprint, devices.kernel_table(config, world.device, dtype)))
    )
    device = world.device.type
    machine = Machine(device, world.size, ranks_here, memory_allowed, dtype.itemsize, has_fla)
    sets = [account.samples for account in data.training if account.samples] if data else []
    if data is None or not sets:
        return job_without_data(config, blueprint, machine)
    lengths = np.concatenate([lengths_of(samples.pieces) for samples in sets])
    longest = max(int(lengths.max()), data.max_length * config.streaming)
    typical = float(lengths.sum()) / sum(map(len, sets))
    return Job(blueprint, machine, longest, typical, _has_reference(config, blueprint))


def _runs_fla(blueprint: Blueprint, kernels: KernelTable) -> bool:
    mixers = {layer.mixer for layer in blueprint.spec.layers}
    sizes = [mixer.sizes(mixer.key_heads) for mixer in mixers if isinstance(mixer, DeltaNetSpec)]
    return any(kernels.expects_fast(DELTA_RULE, each) for each in sizes)


def job_without_data(config: Config, blueprint: Blueprint, machine: Machine) -> Job:
    """Every document is as long as it may be."""
    blueprint.spec.check_max_length(config.max_length)
    length = config.max_length or min(2048, blueprint.spec.max_positions)
    tokens = length * (2 if config.task in ("dpo", "reward") else 1)
    return Job(blueprint, machine, tokens, tokens, _has_reference(config, blueprint))


def _has_reference(config: Config, blueprint: Blueprint) -> bool:
    is_adapter_alone = blueprint.lora is not None and not blueprint.lora.saved
    return config.task == "dpo" and (config.ref_model is not None or not is_adapter_alone)


def choose_settings(job: Job, config: Config) -> tuple[Config, list[str]]:
    """Fill in the flags that trade speed for memory, where the user left them out.

    With `--layout auto`, so too the sizes of the parallelisms. Lines for the user come with it.
    """
    keep = set() if config.layout == "auto" else set(_SIZES)
    if job.machine.device == "cuda":  # Without EP, FSDP would gather every expert for each pass.
        keep.discard("expert_model_parallel_size")
    best, given = find_options(job, config, keep)[0], given_in(config)
    chosen = {n: v for n, v in best.settings.items() if n not in keep and given.get(n) is None}
    sizes = {name: chosen.pop(name) for name in _SIZES if name in chosen}
    if job.machine.ranks == 1:
        chosen.pop("data_parallel_sharding_strategy", None)
    savings = " ".join(f"--{name} {spell(value)}" for name, value in chosen.items())
    layout = replace(best, settings=sizes).flags
    if config.layout == "auto":
        lines = [f"--layout auto chose {layout or 'data parallelism alone'}"]
    else:
        lines, savings = [], f"{layout} {savings}".strip()
    lines += [f"chosen to fit: {savings}"] if savings else []
    return config.replace(**sizes, **chosen), lines


def describe_fit(job: Job, config: Config, placement: Placement) -> str:
    needed, available = estimate_memory(job, config, placement).total, job.machine.memory
    line = f"about {needed / GIB:.2f} of a rank's {available / GIB:.1f} GiB"
    if needed <= available:
        return f"needs {line}"
    return (
        f"WARNING: this may not fit, since it needs {line}. {_remedies(config, job.machine.device)}"
    )


@contextmanager
def explaining_exhaustion(config: Config, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause: BaseException | None = error
        while cause is not None and not _is_exhaustion(cause):  # torch's pipeline wraps errors
            cause = cause.__cause__
        if cause is None:
            raise
        detail = " ".join(str(cause).split())[:200]
        raise PlaitError(f"Out of memory. {_remedies(config, device.type)}\n{detail}") from None


def _is_exhaustion(error: BaseException) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "can't allocate memory" in str(error)


def _remedies(config: Config, device: str) -> str:
    """Those that the run does not use yet."""
    is_split = config.tensor_model_parallel_size > 1
    strategy = config.data_parallel_sharding_strategy
    trains_tower = not (config.freezes("vit") or config.vit_gradient_checkpointing)
    remedies = {
        "a lower --micro_batch_size": (config.micro_batch_size or 1) > 1,
        "a lower --micro_batch_tokens": config.micro_batch_size is None,
        "--recompute_granularity full": config.recompute_granularity != "full",
        "--vit_gradient_checkpointing true": trains_tower,
        "--sequence_parallel true": is_split and not config.sequence_parallel,
        "--data_parallel_sharding_strategy optim_grads_params": strategy != "optim_grads_params",
        "--optimizer_cpu_offload true": device == "cuda" and not config.optimizer_cpu_offload,
        "--tuner_type lora": config.tuner_type == "full",
        "a lower --max_length": True,
    }
    helpful = ", ".join(flag for flag, helps in remedies.items() if helps)
    return f"These would help: {helpful}. `plait plan` lists the layouts that fit."
