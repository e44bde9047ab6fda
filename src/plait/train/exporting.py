"""The work of `plait export`."""

from pathlib import Path

import torch

from plait.checkpoint import folders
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

    weights = source.weights()
    if config.torch_dtype is not None and folders.has_state(source.tuned_folder):
        folders.read_state(source.tuned_folder)  # checks the format's version
        # The masters have digits that the checkpoint's own dtype may have rounded away.
        weights = FirstOf([Pieces(source.tuned_folder / folders.RESUME_FOLDER), weights])
    exporter = Exporter(source, config.torch_dtype)
    try:
        with folders.appearing_whole(target, World(torch.device("cpu"))) as draft:
            if source.adapter is None or config.merge_lora:
                exporter.write_model(draft, weights)
            else:
                exporter.write_adapter(draft, weights)
    except OSError as error:
        raise UserError(f"--output_dir {target} cannot be written: {error.strerror}.") from None
    return source
