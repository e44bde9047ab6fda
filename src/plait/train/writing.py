"""Writes a run's checkpoints. All ranks call each method together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plait.checkpoint import folders, output_dir
from plait.checkpoint.checksums import write_checksums
from plait.checkpoint.export import Exporter
from plait.checkpoint.files import Checksums, write_json
from plait.checkpoint.pieces import Piece, Pieces, write_pieces
from plait.config import Config
from plait.errors import UserError
from plait.parallel.sharding import FirstOf, TensorSource
from plait.parallel.world import World
from plait.train.restoring import trained_weights
from plait.train.state import RunState


@dataclass(frozen=True)
class Snapshot:
    """The pieces that this rank owns."""

    weights: list[Piece]
    optimizer: list[Piece]
    state: RunState


@dataclass(frozen=True)
class Writer:
    world: World
    config: Config
    exporter: Exporter
    resolved_settings: dict[str, Any]
    in_use: Sequence[Path]  # folders that the command names, and that must not be deleted

    def write(self, snapshot: Snapshot) -> Path:
        """The model's own files are made from the resume state, so no rank gathers anything."""
        world, state = self.world, snapshot.state
        checkpoint = folders.checkpoint_path(Path(self.config.output_dir), state.step)
        with folders.appearing_whole(checkpoint, world) as draft:
            resume = draft / folders.RESUME_FOLDER
            with folders.writing_together(checkpoint, world):
                resume.mkdir(exist_ok=True)
                masters = write_pieces(resume, "weights", world.rank, snapshot.weights)
                written = masters | write_pieces(
                    resume, "optimizer", world.rank, snapshot.optimizer
                )
                snapshot.weights.clear()  # they may be copies, which are of no more use
                snapshot.optimizer.clear()
            with folders.writing_together(checkpoint, world):
                trained = Pieces(resume, "weights")
                if self.exporter.source.blueprint.lora is None:
                    written |= self._write_model(draft, trained, state)
                else:
                    written |= self.exporter.write_adapter(draft, self._over_source(trained))
            with folders.writing_together(checkpoint, world):
                for path in () if state.has_optimizer else masters:
                    path.unlink()
            shares = world.gather(written)
            if world.is_main:
                write_json(draft / "args.json", self.resolved_settings)
                folders.write_state(draft, state.model_dump(mode="json"))
                write_checksums(draft, {p: found for share in shares for p, found in share.items()})
        return checkpoint

    def follow_up(self, checkpoint: Path, state: RunState, *, is_new: bool = True) -> None:
        """What comes once a checkpoint is safe, and which a killed run may have left undone."""
        config, world, source = self.config, self.world, self.exporter.source
        merged = folders.merged_path(checkpoint)
        is_wanted = config.merge_lora and source.blueprint.lora is not None
        if is_wanted and (is_new or not world.from_main(merged.exists)):
            with folders.appearing_whole(merged, world) as draft:
                self._write_model(draft, trained_weights(checkpoint, source, config), state)
                if world.is_main:
                    write_json(draft / "args.json", self.resolved_settings)
        with world.together():
            if world.is_main and config.save_total_limit is not None:
                best = folders.checkpoint_path(checkpoint.parent, state.best.step or state.step)
                output_dir.prune(checkpoint, config.save_total_limit, [best, *self.in_use])

    def with_saved_base(self) -> "Writer":
        """An adapter must name its base, so random weights and Megatron's are written too."""
        source = self.exporter.source
        if (source.base is not None and not source.megatron) or source.blueprint.lora is None:
            return self
        folder = Path(self.config.output_dir).resolve() / "base-model"
        base = replace(source, blueprint=replace(source.blueprint, lora=None), adapter=None)
        with folders.appearing_whole(folder, self.world) as draft:
            replace(self.exporter, source=base).write_model(draft, base.weights(self.config.seed))
        renamed = replace(source, name=str(folder), revision=None)
        return replace(self, exporter=replace(self.exporter, source=renamed))

    def _over_source(self, trained: TensorSource) -> TensorSource:
        return FirstOf([trained, self.exporter.source.weights(self.config.seed)])

    def _write_model(self, draft: Path, trained: TensorSource, state: RunState) -> Checksums:
        """Tensors that training left alone come from the source, which must still be the same."""
        source, weights = self.exporter.source, self._over_source(trained)
        if not source.unused_tensors and all(name in trained for name in source.blueprint.shapes):
            return self.exporter.write_model(draft, weights)
        try:
            return self.exporter.write_model(draft, weights)
        finally:  # also after an error, which a changed source would explain
            self._check_source(state)

    def _check_source(self, state: RunState) -> None:
        assert state.identity is not None
        source = self.exporter.source
        try:
            if state.identity.model.startswith(source.fingerprint()):
                return
            cause = "Its weights differ."
        except Exception as error:  # safetensors has its own kinds, as for a missing tensor
            cause = str(error)
        raise UserError(
            f"The model {source.name} has changed during the run, and a checkpoint needs its "
            f"untrained tensors. {cause} Put it back."
        )
