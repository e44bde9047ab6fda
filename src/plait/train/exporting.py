"""The work of `plait export`."""

from pathlib import Path

import torch

from plait.checkpoint import folders
from plait.checkpoint.checksums import find_damage
from plait.checkpoint.export import Exporter
from plait.checkpoint.pieces import Pieces
from plait.checkpoint.source import ModelSource, open_model
from plait.config import ExportConfig
from plait.errors import UserError
from plait.parallel.sharding import FirstOf
from plait.parallel.world import World


def export(config: ExportConfig) -> ModelSource:
    target = Path(config.output_dir).resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"--output_dir {config.output_dir} is not empty. Choose a new folder.")
    source = open_model(config)
    source.require_weights()
    if config.merge_lora and source.adapter is None:
        raise UserError(f"--merge_lora needs an adapter, and {config.model} is a whole model.")

    world, checkpoint, weights = World(torch.device("cpu")), source.tuned_folder, source.weights()
    if folders.has_state(checkpoint):
        folders.read_state(checkpoint)  # checks the format's version
        # The small files are left out, since users edit them.
        _check(checkpoint, world, "*model*.safetensors")
        if config.torch_dtype is not None:
            # The masters have digits that the checkpoint's own dtype may have rounded away.
            _check(checkpoint, world, "weights-*")
            weights = FirstOf([Pieces(checkpoint / folders.RESUME_FOLDER, "weights"), weights])
    exporter = Exporter(source, config.torch_dtype, config.max_shard_size)
    with folders.appearing_whole(target, world) as draft:
        if source.adapter is None or config.merge_lora:
            exporter.write_model(draft, weights)
        else:
            exporter.write_adapter(draft, weights)
    return source


def _check(checkpoint: Path, world: World, pattern: str) -> None:
    if damage := find_damage(checkpoint, world, pattern):
        raise UserError(f"{damage}. Restore it, or export another checkpoint.")
