"""Scores every validation row exactly once."""

import datetime

from plait.batch import Stats, add_stats
from plait.checkpoint.source import open_model
from plait.config import EvalConfig
from plait.data import Data
from plait.errors import UserError
from plait.objectives.objective import Objective
from plait.parallel.world import World
from plait.train import build, devices
from plait.train.engine import Engine
from plait.train.metrics import Record, Sums
from plait.train.prefetch import Prefetcher
from plait.train.reporters.console import show_summary
from plait.train.reporters.kernels import report_kernels
from plait.train.trained_with import adopt_training_settings


def evaluate(engine: Engine, objective: Objective, data: Data) -> Record:
    stats: Stats = {}
    shares = (engine.share(samples, objective) for samples in data.val_batches())
    with Prefetcher(shares, engine.mesh.device) as feed:
        for share in feed:
            stats = add_stats(stats, engine.forward(share, objective))
    sums = Sums()
    sums.add(stats)
    return sums.means(data.val_names, "eval_") | {"eval_targets": int(sum(sums.weights["loss"]))}


def evaluate_model(world: World, config: EvalConfig) -> Record:
    """The work of `plait eval` on one rank."""
    with devices.determinism(config):
        return _evaluate_model(world, config)


def _evaluate_model(world: World, config: EvalConfig) -> Record:
    with world.first_rank_first():
        source = open_model(config)
    source.require_weights()
    config, notes = adopt_training_settings(config, source)
    if config.mtp_num_layers:  # perhaps adopted just now
        source = open_model(config)
    if source.new_heads:
        raise UserError(f"{config.model} has no MTP head {source.new_heads[0]} to evaluate.")
    setup = build.prepare(world, source, config, world.broadcast(datetime.date.today()))
    source, placement, data = setup.source, setup.placement, setup.data
    assert data is not None
    if config.task == "dpo" and config.ref_model is None and source.adapter is None:
        raise UserError("Give --ref_model: DPO's loss compares the model with its reference.")
    if world.is_main:
        show_summary(config.model, source, placement, world.device, setup.dtype, data, notes)

    mesh, kernels = (
        placement.connect(world),
        devices.kernel_table(config, world.device, setup.dtype),
    )
    engine = Engine(source.blueprint, placement, mesh, setup.dtype, config, kernels)
    report_kernels(world, kernels)
    engine.store.load(source.weights())
    build.add_reference(engine, setup)
    world.barrier()
    return evaluate(engine, setup.objective(), data)
