"""The work of `plait plan`."""

import math
from collections.abc import Iterator
from dataclasses import astuple, fields, replace
from importlib.util import find_spec

from plait.checkpoint.source import open_model
from plait.config.commands import PlanConfig
from plait.errors import UserError
from plait.parallel.launch import count_ranks
from plait.parallel.world import choose_device
from plait.train import devices
from plait.train.placement import compute_dtype
from plait.train.planning.fitting import job_without_data
from plait.train.planning.job import Job, Machine
from plait.train.planning.memory import GIB, Memory
from plait.train.planning.search import Option, find_options
from plait.train.tuning import choose_tuner

_GPU_GIB = 80


def plan(config: PlanConfig) -> tuple[list[str], bool]:
    """The lines to show, and whether any layout fits."""
    if config.gpus is not None and config.nproc_per_node is not None:
        config = config.replace(gpus_per_node=config.nproc_per_node)
    machine, assumed = _machine(config), ""
    if "global_batch_size" not in config.model_fields_set and machine.ranks > 8:
        config = config.replace(global_batch_size=2 * machine.ranks)
        assumed = f"--global_batch_size {config.global_batch_size}"
    source = open_model(config, with_weights=bool(config.adapters))
    if config.task not in ("causal_lm", "dpo"):  # a few scores weigh nothing
        spec = replace(source.blueprint.spec, head="none", tied=False)
        source = replace(source, blueprint=replace(source.blueprint, spec=spec))
    source, tuned = choose_tuner(source, config)
    job = job_without_data(tuned, source.blueprint, machine)
    if not (options := find_options(job, tuned)):
        raise UserError(f"No layout of this model uses {machine.ranks} ranks.")
    fitting = [option for option in options if option.fits]
    lines = [*_describe(job, config), ""]
    if fitting:
        lines.append(f"{len(fitting)} of {len(options)} layouts fit. The fastest, by estimate:")
    else:
        lines.append(
            "No layout fits. Try more ranks, a lower --max_length, --tuner_type lora or "
            "--optimizer_cpu_offload true. The leanest:"
        )
    for number, option in enumerate((fitting or options)[: config.top], 1):
        lines += _show(number, option, options[0], assumed)
    return lines, bool(fitting)


def _machine(config: PlanConfig) -> Machine:
    if config.gpus is not None:
        memory, value_bytes = (
            (config.gpu_memory or _GPU_GIB) * GIB,
            4 if config.torch_dtype == "float32" else 2,
        )
        has_fla = find_spec("fla") is not None
        return Machine("cuda", config.gpus, config.gpus_per_node, memory, value_bytes, has_fla)
    device, ranks = choose_device(), count_ranks(config.nproc_per_node)
    memory = config.gpu_memory * GIB if config.gpu_memory else devices.memory_bytes(device, ranks)
    return Machine(
        device.type, ranks, ranks, memory, compute_dtype(config.torch_dtype, device).itemsize
    )


def _describe(job: Job, config: PlanConfig) -> Iterator[str]:
    blueprint, machine = job.blueprint, job.machine
    sizes = {name: math.prod(shape) / 1e9 for name, shape in blueprint.shapes.items()}
    total, trained = sum(sizes.values()), sum(sizes[name] for name in blueprint.trained)
    yield f"model   {config.model}: {total:.3g}B parameters, of which {trained:.3g}B are trained"
    kind = "GPU" if machine.device == "cuda" else "CPU"
    yield f"ranks   {machine.ranks} × {kind}, {machine.memory / GIB:.3g} GiB each"
    yield f"step    {config.global_batch_size} × {job.longest:,} tokens"
    if blueprint.spec.vision is not None:
        yield "        The vision tower's activations come on top, and depend on the images."


def _show(number: int, option: Option, best: Option, assumed: str) -> Iterator[str]:
    parts = zip(fields(Memory), astuple(option.memory), strict=True)
    memory = ", ".join(f"{part.name} {size / GIB:.1f}" for part, size in parts)
    traffic = ", ".join(f"{name} {sent / GIB:.1f}" for name, sent in option.cost.traffic.items())
    slowdown = option.cost.seconds / best.cost.seconds
    yield f"\n{number}. {option.layout}"
    yield f"   memory   {option.memory.total / GIB:.1f} GiB a rank: {memory}"
    yield f"   time     {slowdown:.2f} × the first; pipeline bubble {option.cost.bubble:.0%}"
    yield f"   traffic  {f'GiB a rank and step: {traffic}' if traffic else 'none'}"
    yield f"   flags    {' '.join(filter(None, (option.flags, assumed))) or 'none needed'}"
