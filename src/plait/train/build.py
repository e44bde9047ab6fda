"""From settings to a checked set-up, and from that to an engine."""

import datetime
from dataclasses import dataclass, replace
from typing import Any

import torch

from plait.checkpoint.source import ModelSource, open_model
from plait.config import Config, EvalConfig
from plait.config.model import ModelSettings
from plait.config.vision import MediaSettings
from plait.data import Data, load_tokenizer, placer_for, prepare_data
from plait.data.media.placing import Placer
from plait.data.routes import RouteShape
from plait.errors import UserError
from plait.models.blueprint import Blueprint
from plait.objectives.objective import Objective
from plait.objectives.tokens import TokenObjective, UsersObjective
from plait.optim.optimizer import Optimizer
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.train import devices, tasks
from plait.train.engine import Engine
from plait.train.placement import Placement, compute_dtype
from plait.train.planning import fitting
from plait.train.tuning import choose_tuner, training_options


@dataclass(frozen=True)
class Setup:
    """All that is known before a weight is loaded."""

    config: Any  # a Config or an EvalConfig, with an adapter's own settings filled in
    source: ModelSource
    tokenizer: Any
    data: Data | None
    placement: Placement
    dtype: torch.dtype
    reference: ModelSource | None  # DPO's, where the model cannot serve without its adapter
    notes: tuple[str, ...]  # for the user
    microbatch_tokens: int  # the most that training expects

    def objective(self, users: TokenObjective | None = None) -> Objective:
        sources = max(len(self.data.names), len(self.data.val_names)) if self.data else 1
        if users is None:
            return tasks.objective_for(self.config, self.source, sources)
        if self.config.task != "causal_lm" or self.source.blueprint.spec.mtp_depth:
            raise UserError("Your own objective needs `sft` or `pt`, without --task_type or MTP.")
        return UsersObjective(users, sources)

    def fingerprint(self) -> str:
        """Of the weights that the run starts from, and of a reference that the user names."""
        named = self.reference.fingerprint() if self.reference and self.config.ref_model else ""
        return self.source.fingerprint() + named


def prepare(
    world: World, source: ModelSource, config: Config | EvalConfig, today: datetime.date
) -> Setup:
    if getattr(config, "layout", None) != "auto":
        Placement.of(config, source.blueprint.spec, world.size)  # refuse before the slow part
    if isinstance(config, Config):
        devices.check(config, world.device)
    dtype = compute_dtype(config.torch_dtype, world.device)
    source = tasks.with_new_tokens(source, config)
    tokenizer = open_tokenizer(source, config)
    has_data = config.dataset or config.val_dataset
    data = _open_data(world, source, tokenizer, config, today) if has_data else None
    source = tasks.with_head(source, config, data, tokenizer.pad_token_id)
    notes: list[str] = []
    tokens = 0
    if isinstance(config, Config):
        source, config = choose_tuner(source, config)
        config, notes, tokens = _fit(world, config, source.blueprint, dtype, data)
    placement = Placement.of(config, source.blueprint.spec, world.size)
    reference = _reference(world, source, config) if config.task == "dpo" else None
    return Setup(config, source, tokenizer, data, placement, dtype, reference, tuple(notes), tokens)


def _fit(
    world: World, config: Config, blueprint: Blueprint, dtype: torch.dtype, data: Data | None
) -> tuple[Config, list[str], int]:
    job = fitting.job_here(world, config, blueprint, dtype, data)
    config, choices = fitting.choose_settings(job, config)
    placement = Placement.of(config, blueprint.spec, world.size)
    notes = [*devices.notes(config, world.device), *choices]
    notes.append(fitting.describe_fit(job, config, placement))
    return config, notes, job.microbatches(config, placement.layout).tokens


def open_tokenizer(source: ModelSource, settings: ModelSettings) -> Any:
    return load_tokenizer(
        source.tokenizer_folder,
        trust_remote_code=settings.trust_remote_code,
        chat_template=getattr(settings, "chat_template", None),
    )


def open_placer(source: ModelSource, tokenizer: Any, settings: MediaSettings) -> Placer | None:
    vision, folder = source.blueprint.spec.vision, source.side_files["config.json"].parent
    return placer_for(vision and vision.config, folder, tokenizer, settings)


def _open_data(
    world: World,
    source: ModelSource,
    tokenizer: Any,
    config: Config | EvalConfig,
    today: datetime.date,
) -> Data:
    spec = source.blueprint.spec
    spec.check_max_length(config.max_length)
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
        placer=open_placer(source, tokenizer, config),
    )


def _reference(
    world: World, source: ModelSource, config: Config | EvalConfig
) -> ModelSource | None:
    plan, spec = source.blueprint.lora, source.blueprint.spec
    if config.ref_model is None:
        if plan is not None and not plan.saved:
            return None
        return replace(source, blueprint=replace(source.blueprint, lora=None), adapter=None)
    with world.first_rank_first():
        reference = open_model(ModelSettings(model=config.ref_model))
    reference.require_weights()
    other = reference.blueprint.spec
    if (other.head, other.vocab_size, other.layers) != (spec.head, spec.vocab_size, spec.layers):
        raise UserError(f"--ref_model {config.ref_model} must have the shape of --model.")
    return reference


def training_engine(
    world: World, blueprint: Blueprint, placement: Placement, config: Config, schedule: Schedule
) -> Engine:
    """With an optimizer, and as yet without weights."""
    options = training_options(config, blueprint)
    dtype = compute_dtype(config.torch_dtype, world.device)
    kernels = devices.kernel_table(config, world.device, dtype)
    engine = Engine(blueprint, placement, placement.connect(world), dtype, config, kernels, options)
    scales_loss = dtype == torch.float16
    engine.optimizer = Optimizer(
        engine.store.trained,
        engine.mesh,
        config,
        schedule,
        kernels,
        scales_loss=scales_loss,
        components=blueprint.trained_components,
    )
    return engine


def add_reference(engine: Engine, setup: Setup) -> None:
    """A frozen second model on the same ranks, if the task needs one."""
    if (source := setup.reference) is not None:
        engine.reference = Engine(
            source.blueprint,
            setup.placement,
            engine.mesh,
            engine.dtype,
            setup.config,
            engine.kernels,
        )
        engine.reference.store.load(source.weights(setup.config.seed))
