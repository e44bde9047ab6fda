"""From settings to a model, its data and an engine."""

import datetime
from dataclasses import replace
from typing import Any

import torch

from plait.checkpoint.source import ModelSource
from plait.config import Config, EvalConfig
from plait.config.base import spell
from plait.config.model import ModelSettings
from plait.data import Data, load_tokenizer, prepare_data
from plait.errors import UserError
from plait.models.blueprint import Blueprint
from plait.models.decoder import TrainingOptions
from plait.models.lora import LoraPlan, match_saved, match_targets
from plait.objectives.language_model import LanguageModelObjective
from plait.objectives.objective import Objective
from plait.optim.optimizer import Optimizer
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.train.engine import Engine
from plait.train.placement import Placement, compute_dtype


def choose_tuner(source: ModelSource, config: Config) -> tuple[ModelSource, Config]:
    """The model with what is to be trained, and the settings with an adapter's own filled in."""
    blueprint = source.blueprint
    if blueprint.lora is not None:
        config = _adopt_adapter(config, blueprint.lora)
        _check_adapter_modules(config, blueprint)
        plan = replace(blueprint.lora, dropout=config.lora_dropout)
    elif config.tuner_type == "lora":
        plan = _new_adapter(config, blueprint)
    else:
        return source, config
    return replace(source, blueprint=blueprint.with_lora(plan)), config


def _new_adapter(config: Config, blueprint: Blueprint) -> LoraPlan:
    saved = match_saved(blueprint.modules, config.modules_to_save)
    targets = match_targets(blueprint.linears, config.target_modules, config.target_regex)
    if not (targets := [link for link in targets if link not in saved]):
        raise UserError("--modules_to_save covers every module that LoRA was to adapt.")
    return LoraPlan(
        config.lora_rank,
        config.lora_alpha,
        config.use_rslora,
        config.lora_dropout,
        tuple(targets),
        tuple(saved),
    )


def _adopt_adapter(config: Config, plan: LoraPlan) -> Config:
    own = {
        "tuner_type": "lora",
        "lora_rank": plan.rank,
        "lora_alpha": plan.alpha,
        "use_rslora": plan.rslora,
    }
    for name in config.model_fields_set & own.keys():
        if getattr(config, name) != own[name]:
            raise UserError(
                f"--{name} {spell(getattr(config, name))} differs from the adapter's "
                f"{spell(own[name])}. Leave the flag out, or first merge the adapter with "
                "`plait export --merge_lora true`."
            )
    return config.replace(**own)


def _check_adapter_modules(config: Config, blueprint: Blueprint) -> None:
    """Flags that choose modules cannot change an adapter that exists."""
    plan = blueprint.lora
    assert plan is not None
    asked = _new_adapter(config, blueprint)
    for flags, differs in (
        (("target_modules", "target_regex"), asked.targets != plan.targets),
        (("modules_to_save",), asked.saved != plan.saved),
    ):
        for flag in config.model_fields_set.intersection(flags):
            if differs and getattr(config, flag) != Config.model_fields[flag].default:
                raise UserError(f"--{flag} differs from the adapter's. Leave the flag out.")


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
    return prepare_data(
        config,
        tokenizer,
        max_positions=spec.max_positions,
        vocab_size=spec.vocab_size,
        today=today,
        train=isinstance(config, Config),
        show_progress=world.is_main,
    )


def objective_for(config: Config | EvalConfig, blueprint: Blueprint, data: Data) -> Objective:
    return LanguageModelObjective(sources=max(len(data.names), len(data.val_names)))


def training_engine(
    world: World, blueprint: Blueprint, placement: Placement, config: Config, schedule: Schedule
) -> Engine:
    """With an optimizer, and as yet without weights."""
    recompute_layers = 0
    if config.recompute_granularity == "full":
        is_block = config.recompute_method == "block"
        recompute_layers = config.recompute_num_layers if is_block else len(blueprint.spec.layers)
    options = TrainingOptions(
        config.attention_dropout,
        config.hidden_dropout,
        config.recompute_granularity == "selective",
        recompute_layers,
    )
    dtype = compute_dtype(config.torch_dtype, world.device)
    engine = Engine(blueprint, placement, placement.connect(world), dtype, config, options)
    scales_loss = dtype == torch.float16
    engine.optimizer = Optimizer(engine.store.trained, config, schedule, scales_loss=scales_loss)
    return engine
