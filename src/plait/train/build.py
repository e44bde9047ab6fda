"""From settings to a model, its data and an engine."""

import datetime
from typing import Any

import torch

from plait.checkpoint.source import ModelSource
from plait.config import Config, EvalConfig
from plait.config.model import ModelSettings
from plait.data import Data, load_tokenizer, prepare_data
from plait.data.routes import RouteShape
from plait.errors import UserError
from plait.models.blueprint import Blueprint
from plait.objectives.language_model import LanguageModelObjective
from plait.objectives.objective import Objective
from plait.optim.optimizer import Optimizer
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.train.engine import Engine
from plait.train.placement import Placement, compute_dtype
from plait.train.tuning import choose_tuner, training_options

__all__ = ["choose_tuner", "objective_for", "open_data", "open_tokenizer", "training_engine"]


def open_tokenizer(source: ModelSource, settings: ModelSettings) -> Any:
    return load_tokenizer(
        source.tokenizer_folder,
        trust_remote_code=settings.trust_remote_code,
        chat_template=getattr(settings, "chat_template", None),
    )


def open_data(
    world: World,
    source: ModelSource,
    tokenizer: Any,
    config: Config | EvalConfig,
    today: datetime.date,
) -> Data:
    spec = source.blueprint.spec
    if spec.rotary is None and (config.max_length or 0) > spec.max_positions:
        raise UserError(
            f"--max_length {config.max_length} is more than the {spec.max_positions} positions "
            "that this model has."
        )
    routes = None
    if spec.router is not None and getattr(config, "router_replay_mode", None) == "R3":
        sparse = tuple(spec.expert_layers)
        routes = RouteShape(len(spec.layers), spec.router.top_k, spec.router.experts, sparse)
    return prepare_data(
        config,
        tokenizer,
        max_positions=spec.max_positions,
        vocab_size=spec.vocab_size,
        today=today,
        train=isinstance(config, Config),
        show_progress=world.is_main,
        routes=routes,
    )


def objective_for(config: Config | EvalConfig, blueprint: Blueprint, data: Data) -> Objective:
    sources = max(len(data.names), len(data.val_names))
    mtp_weight = config.mtp_loss_scaling_factor if isinstance(config, Config) else 0.0
    return LanguageModelObjective(sources, blueprint.spec.mtp_depth, mtp_weight)


def training_engine(
    world: World, blueprint: Blueprint, placement: Placement, config: Config, schedule: Schedule
) -> Engine:
    """With an optimizer, and as yet without weights."""
    options = training_options(config, blueprint)
    dtype = compute_dtype(config.torch_dtype, world.device)
    engine = Engine(blueprint, placement, placement.connect(world), dtype, config, options)
    scales_loss = dtype == torch.float16
    engine.optimizer = Optimizer(
        engine.store.trained, engine.mesh, config, schedule, scales_loss=scales_loss
    )
    return engine
