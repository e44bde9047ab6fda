"""Engines and samples for a simulated GPU, which needs no weights and no data."""

import datetime
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from plait import Config
from plait.batch import Example, Sample
from plait.checkpoint.source import open_model
from plait.optim.schedule import Schedule
from plait.train import build
from plait.train.engine import Engine
from simulator.gpu import Gpu


def prepare(gpu: Gpu, model: str | PathLike[str], **settings: Any) -> build.Setup:
    config = Config(model=str(model), **settings)
    source = open_model(config, with_weights=False)
    return build.prepare(gpu.world, source, config, datetime.date.today())


def engine_for(gpu: Gpu, setup: build.Setup) -> Engine:
    blueprint, schedule = setup.source.blueprint, Schedule("constant")
    return build.training_engine(gpu.world, blueprint, setup.placement, setup.config, schedule)


def build_engine(gpu: Gpu, model: str | PathLike[str], **settings: Any) -> Engine:
    """The engine that a run with these settings would train."""
    return engine_for(gpu, prepare(gpu, model, **settings))


def random_samples(lengths: Sequence[int], vocab_size: int = 64) -> list[Sample]:
    """One document of each length, in which every token but the last has a target."""
    generator, samples = np.random.default_rng(0), []
    for length in lengths:
        tokens = generator.integers(vocab_size, size=length)
        weights = (np.arange(length) < length - 1).astype(np.float32)
        samples.append((Example(tokens, np.roll(tokens, -1), weights),))
    return samples
