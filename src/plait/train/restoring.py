"""Loads a checkpoint back into an engine."""

from dataclasses import replace
from pathlib import Path

import torch

from plait.checkpoint import folders, peft
from plait.checkpoint.pieces import Pieces
from plait.checkpoint.source import ModelSource, open_model
from plait.checkpoint.weights import LinkedTensors
from plait.config import Config
from plait.parallel.sharding import FirstOf, TensorSource
from plait.train.engine import Engine
from plait.train.state import RunState


def trained_weights(checkpoint: Path, source: ModelSource, config: Config) -> TensorSource:
    """The masters, or where --no_save_optim left them out, the model's own files."""
    if masters := Pieces(checkpoint / folders.RESUME_FOLDER, "weights"):
        return masters
    if source.blueprint.lora is not None:
        adapter = peft.Adapter.open(checkpoint)
        links = [link for link in source.links if link.name in adapter.mtp_heads]
        heads = LinkedTensors(adapter.mtp_heads, links, source.blueprint.shapes)
        return FirstOf([adapter.tensors(source.blueprint), heads])
    exported = open_model(config.replace(model=checkpoint, model_revision=None, tokenizer=None))
    exported.require_weights()
    return exported.weights(config.seed)


@torch.no_grad()
def restore_optimizer(engine: Engine, checkpoint: Path | None, state: RunState) -> None:
    """Without a checkpoint its state starts anew, while the schedule goes on."""
    assert engine.optimizer is not None
    if checkpoint is None:
        state.optimizer_start = state.counters.updates
    else:
        pieces = Pieces(checkpoint / folders.RESUME_FOLDER, "optimizer")
        for name, shard, value in engine.changing_state():
            if value is not shard.value:
                value.copy_(pieces.read(name, shard.box))
    # Adam corrects its averages for their own age, which may be less than the run's.
    age = state.counters.updates - state.optimizer_start
    engine.optimizer.restore(replace(state.counters, updates=age))
    engine.optimizer.counters = state.counters
