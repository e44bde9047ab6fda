"""Writes a run's checkpoints, and loads one back."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from plait.checkpoint import folders
from plait.checkpoint.export import Exporter
from plait.checkpoint.files import write_json
from plait.checkpoint.pieces import Pieces, write_pieces
from plait.config import Config
from plait.parallel.sharding import FirstOf, TensorSource
from plait.parallel.world import World
from plait.train.engine import Engine
from plait.train.state import RunState


@dataclass(frozen=True)
class Saver:
    world: World
    config: Config
    exporter: Exporter
    resolved_settings: dict[str, Any]

    def save(self, engine: Engine, state: RunState) -> Path:
        """The model's own files are made from the resume state, so no rank gathers anything."""
        checkpoint = folders.checkpoint_path(Path(self.config.output_dir), state.step)
        pieces = engine.changing_state()
        owned = [(name, shard.box, value) for name, shard, value in pieces if shard.owned]

        with folders.appearing_whole(checkpoint, self.world) as draft:
            (draft / folders.RESUME_FOLDER).mkdir(exist_ok=True)
            write_pieces(draft / folders.RESUME_FOLDER, self.world.rank, owned)
            self.world.barrier()
            if engine.blueprint.lora is None:
                self.exporter.write_model(draft, self._weights_in(draft))
            else:
                self.exporter.write_adapter(draft, self._weights_in(draft))
            if self.world.is_main:
                write_json(draft / "args.json", self.resolved_settings)
                folders.write_state(draft, state.model_dump(mode="json"))
        self.merge(checkpoint)
        return checkpoint

    def merge(self, checkpoint: Path) -> None:
        if self.config.merge_lora and self.exporter.source.blueprint.lora is not None:
            with folders.appearing_whole(folders.merged_path(checkpoint), self.world) as draft:
                self.exporter.write_model(draft, self._weights_in(checkpoint))
                if self.world.is_main:
                    write_json(draft / "args.json", self.resolved_settings)

    def with_saved_base(self) -> "Saver":
        """An adapter on random weights is of no use without them, so they are written too."""
        source = self.exporter.source
        if source.base is not None or source.blueprint.lora is None:
            return self
        folder = Path(self.config.output_dir).resolve() / "base-model"
        base = replace(source, blueprint=replace(source.blueprint, lora=None))
        with folders.appearing_whole(folder, self.world) as draft:
            exporter = replace(self.exporter, source=base)
            exporter.write_model(draft, base.weights(self.config.seed))
        renamed = replace(source, name=str(folder), revision=None)
        return replace(self, exporter=replace(self.exporter, source=renamed))

    def _weights_in(self, checkpoint: Path) -> TensorSource:
        trained = Pieces(checkpoint / folders.RESUME_FOLDER)
        return FirstOf([trained, self.exporter.source.weights(self.config.seed)])


@torch.no_grad()
def restore(engine: Engine, initial: TensorSource, checkpoint: Path, state: RunState) -> None:
    """Frozen weights come from `initial`, and all else from the checkpoint."""
    assert engine.optimizer is not None
    pieces = Pieces(checkpoint / folders.RESUME_FOLDER)
    engine.store.load(initial, pieces)
    for name, shard, value in engine.changing_state():
        if value is not shard.value:
            value.copy_(pieces.read(name, shard.box))
    engine.optimizer.restore(state.counters)
