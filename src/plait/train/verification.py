"""Runs steps on a layout and on one process side by side, and compares them."""

import datetime
import math
from dataclasses import dataclass, field, replace
from itertools import islice

import torch
from torch import Tensor

from plait.checkpoint.source import ModelSource, open_model
from plait.config import VerifyConfig
from plait.config.layout import LayoutSettings
from plait.data import Batch
from plait.errors import UserError
from plait.objectives.objective import Objective
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.train import build
from plait.train.engine import Engine
from plait.train.placement import Placement

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}

# A gradient that is zero but for rounding is measured against this share of the global norm.
_NORM_FLOOR = 1e-4


@dataclass
class Comparison:
    """The largest relative differences over the steps."""

    layout: str
    tolerance: float
    steps: int = 0
    loss: float = 0.0
    grad_norm: float = 0.0
    gradients: dict[str, float] = field(default_factory=dict)

    @property
    def worst(self) -> float:
        return max(self.loss, self.grad_norm, *self.gradients.values())

    @property
    def passed(self) -> bool:
        return self.worst <= self.tolerance


def verify(world: World, config: VerifyConfig) -> Comparison:
    """The work of `plait verify` on one rank. Only the main rank's result is filled in."""
    with world.first_rank_first():
        source = _open(config)
    if "aux_loss" in config.balance_coefficients:
        raise UserError("aux_loss depends on the layout by definition. Verify with seq_aux_loss.")
    if config.fp8_format:
        raise UserError("FP8's scales depend on the layout. Verify without --fp8_format.")
    quiet = config.replace(attention_dropout=0, hidden_dropout=0, lora_dropout=0)
    setup = build.prepare(world, source, quiet, world.broadcast(datetime.date.today()))
    source, tuned, placement, data = setup.source, setup.config, setup.placement, setup.data
    assert data is not None
    blueprint = source.blueprint
    schedule = Schedule.of(tuned, data.total_steps)

    engine = build.training_engine(world, blueprint, placement, tuned, schedule)
    engine.store.load(source.weights(config.seed))
    build.add_reference(engine, setup)
    reference = None
    if world.is_main:
        alone = Placement.of(LayoutSettings(), blueprint.spec, ranks=1)
        plain = tuned.replace(recompute_granularity="none", compile=False)
        reference = build.training_engine(World(world.device), blueprint, alone, plain, schedule)
        reference.store.load(source.weights(config.seed))
        build.add_reference(reference, replace(setup, placement=alone))

    comparison = Comparison(str(placement.layout), config.tolerance or _TOLERANCES[engine.dtype])
    objective = setup.objective()
    for batch in islice(data.train_batches(), config.verify_steps):
        _compare_step(world, engine, reference, batch, objective, comparison)
    if world.is_main and not comparison.steps:
        raise UserError("Every step overflowed. Lower --initial_loss_scale, or check the weights.")
    return comparison


def _open(config: VerifyConfig) -> ModelSource:
    if not config.tiny:
        return open_model(config, with_weights=not config.from_scratch)
    if config.ref_model is not None:
        raise UserError("--tiny true makes its own reference: leave out --ref_model.")
    source = open_model(config, with_weights=False)
    tiny = replace(source.blueprint, spec=source.blueprint.spec.shrunk())
    return replace(source, blueprint=tiny, base=None, adapter=None, heads=None)


def _compare_step(
    world: World,
    engine: Engine,
    reference: Engine | None,
    batch: Batch,
    objective: Objective,
    comparison: Comparison,
) -> None:
    samples = batch.samples
    if engine.blueprint.spec.router is not None and samples[0][0].routes is None:
        # Rounding can tip a close choice between experts, which would drown every other difference.
        samples = engine.record_routes(samples)

    def loss_of(runner: Engine) -> float:
        stat = runner.forward_backward(samples, objective)["loss"]
        return float(stat.total.sum() / stat.weight.sum())

    expected_loss = loss_of(reference) if reference else 0.0
    world.barrier()
    loss = loss_of(engine)
    expected = reference.gradients() if reference else None
    distances: dict[str, tuple[float, float]] = {}
    for name, gradient in engine.gradients():
        if expected is not None:
            wanted = next(expected)[1]
            distances[name] = (_norm(gradient - wanted), _norm(wanted))
    update = engine.optim_step()

    if reference is not None and not (wanted_update := reference.optim_step()).was_skipped:
        norm = wanted_update.grad_norm
        comparison.steps += 1
        comparison.loss = max(comparison.loss, _ratio(loss - expected_loss, expected_loss))
        comparison.grad_norm = max(comparison.grad_norm, _ratio(update.grad_norm - norm, norm))
        for name, (distance, size) in distances.items():
            ratio = _ratio(distance, max(size, _NORM_FLOOR * norm))
            comparison.gradients[name] = max(comparison.gradients.get(name, 0.0), ratio)
    _copy_weights(engine, reference)


@torch.no_grad()
def _copy_weights(engine: Engine, reference: Engine | None) -> None:
    """Adam magnifies rounding, so each step starts from the layout's weights on both sides."""
    targets = {shard.name: shard.value for shard in reference.store.trained} if reference else {}
    for name in sorted(engine.blueprint.trained):
        weight = engine.store.whole(name, engine.blueprint.shapes[name])
        if reference is not None:
            targets[name].copy_(weight)
    if reference is not None:
        reference.store.publish()


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dim=-1).double().norm())


def _ratio(difference: float, size: float) -> float:
    """Infinite where it is undefined, so that a NaN can never pass."""
    if difference == 0:
        return 0.0
    return abs(difference / size) if size and math.isfinite(difference / size) else math.inf
