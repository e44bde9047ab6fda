"""The work of `plait export`."""

from pathlib import Path

import torch

from plait.checkpoint import folders
from plait.checkpoint.checksums import find_damage
from plait.checkpoint.export import Exporter
from plait.checkpoint.megatron.arguments import caveats
from plait.checkpoint.megatron.names import check_supported
from plait.checkpoint.megatron.writing import MegatronExporter
from plait.checkpoint.pieces import Pieces
from plait.checkpoint.source import ModelSource, open_model
from plait.config import ExportConfig
from plait.drafts import new_output_dir
from plait.errors import UserError
from plait.parallel.sharding import FirstOf, TensorSource
from plait.parallel.world import World


def export(config: ExportConfig) -> list[str]:
    """Returns what the user should be told."""
    target = new_output_dir(config.output_dir)
    source = open_model(config)
    _check_request(config, source)

    world, checkpoint, weights = World(torch.device("cpu")), source.tuned_folder, source.weights()
    if folders.has_state(checkpoint):
        folders.read_state(checkpoint)  # checks the format's version
        # The small files are left out, since users edit them.
        _check(checkpoint, world, "*model*.safetensors")
        if config.torch_dtype is not None:
            # The masters have digits that the checkpoint's own dtype may have rounded away.
            _check(checkpoint, world, "weights-*")
            weights = FirstOf([Pieces(checkpoint / folders.RESUME_FOLDER, "weights"), weights])
    with folders.appearing_whole(target, world) as draft:
        report = _write(config, source, weights, draft)
    return [*(source.megatron.notes if source.megatron else ()), *report]


def _check_request(config: ExportConfig, source: ModelSource) -> None:
    source.require_weights()
    if config.merge_lora and source.adapter is None:
        raise UserError(f"--merge_lora needs an adapter, and {config.model} is a whole model.")
    if config.to_mcore:
        check_supported(source.blueprint)
    if source.adapter and not config.merge_lora and (config.to_mcore or source.megatron):
        flag = "--to_mcore true" if config.to_mcore else "--mcore_model"
        raise UserError(f"With {flag}, an adapter can only be merged in: add --merge_lora true.")


def _write(
    config: ExportConfig, source: ModelSource, weights: TensorSource, draft: Path
) -> list[str]:
    options, folder = (source, config.torch_dtype, config.max_shard_size), config.output_dir
    if config.to_mcore:
        exporter = MegatronExporter(*options)
        exporter.write(draft, weights)
        notes = (*caveats(source.blueprint.spec), *_kept(exporter.carried, "Megatron"))
        return [*notes, f"wrote Megatron's checkpoint to {folder}"]
    if source.adapter is None or config.merge_lora:
        Exporter(*options).write_model(draft, weights)
        return [*_kept(source.unused_tensors, "Plait"), f"wrote the model to {folder}"]
    Exporter(*options).write_adapter(draft, weights)
    return [f"wrote the adapter to {folder}; --merge_lora true writes a whole model"]


def _kept(unused: list[str], program: str) -> list[str]:
    if not unused:
        return []
    return [f"kept {len(unused)} tensors that {program} does not use, such as {unused[0]}"]


def _check(checkpoint: Path, world: World, pattern: str) -> None:
    if damage := find_damage(checkpoint, world, pattern):
        raise UserError(f"{damage}. Restore it, or export another checkpoint.")
