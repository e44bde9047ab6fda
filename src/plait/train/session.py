"""A loaded model, as callbacks and hand-written loops see it."""

import copy
import datetime
import shutil
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from plait.batch import Example, Sample, rows_of
from plait.checkpoint import folders
from plait.checkpoint.export import Exporter
from plait.checkpoint.pieces import Piece, Pieces, write_pieces
from plait.checkpoint.source import open_model
from plait.config import Config
from plait.data import chat_template_to_export
from plait.drafts import is_taken
from plait.errors import UserError
from plait.objectives.tokens import TokenObjective
from plait.optim.schedule import Schedule
from plait.parallel.sharding import FirstOf
from plait.parallel.world import World
from plait.train import build, gathering
from plait.train.allocator import tune_allocator
from plait.train.engine import Engine
from plait.train.metrics import means_of
from plait.train.reporters.kernels import report_kernels


class Session:
    """Every rank calls each method together, with the same examples, and gets the same result."""

    def __init__(
        self, world: World, setup: build.Setup, engine: Engine, objective: TokenObjective | None
    ) -> None:
        self._world, self._setup, self._engine, self._objective = world, setup, engine, objective
        self._stop_reason: str | None = None
        # A stream is tokenised on another thread, and a call that truncates changes the tokenizer.
        is_in_use = setup.config.streaming
        self._tokenizer = copy.deepcopy(setup.tokenizer) if is_in_use else setup.tokenizer

    @property
    def config(self) -> Config:
        return self._setup.config

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @property
    def is_main(self) -> bool:
        return self._world.is_main

    @property
    def step(self) -> int:
        """Steps so far, skipped ones included."""
        assert self._engine.optimizer is not None
        return self._engine.optimizer.counters.steps

    def batches(self) -> Iterator[list[Example]]:
        """The examples of each step of the config's data, from the start."""
        if self._setup.data is None:
            raise UserError("The config has no dataset to take batches from.")
        for batch in self._setup.data.train_batches():
            yield [example for sample in batch.samples for example in sample]

    def forward_backward(
        self, examples: Sequence[Example], objective: TokenObjective | None = None
    ) -> dict[str, Any]:
        """Add the gradient of the mean loss over these examples, and return their metrics."""
        chosen = self._setup.objective(objective or self._objective)
        return means_of(self._engine.forward_backward(self._checked(examples), chosen))

    def optim_step(self) -> dict[str, Any]:
        """Update the weights, unless `grad_norm` is not finite, and clear the gradients."""
        update = self._engine.optim_step()
        return {"grad_norm": update.grad_norm, **update.learning_rates}

    def forward(
        self, examples: Sequence[Example], objective: TokenObjective | None = None
    ) -> dict[str, Any]:
        """The metrics alone, without dropout."""
        chosen = self._setup.objective(objective or self._objective)
        return means_of(self._engine.forward(self._checked(examples), chosen))

    def log_probs(self, examples: Sequence[Example]) -> list[Tensor]:
        """For each example, each token's log-probability on the CPU, or 0 where its weight is."""
        if self._engine.blueprint.spec.head != "tokens":
            raise UserError(f"A model for {self.config.task} gives no token a probability.")
        return gathering.log_probs(self._engine, self._checked(examples))

    def record_routes(self, examples: Sequence[Example]) -> list[Example]:
        """The examples with the experts that their tokens choose now, for passes to replay."""
        if self._engine.blueprint.spec.router is None:
            raise UserError("The model has no experts to record routes to.")
        return [e for row in self._engine.record_routes(self._checked(examples)) for e in row]

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 weights one at a time, named as in transformers and, for LoRA, in PEFT."""
        return self._engine.weights()

    def export(self, folder: str | PathLike[str], *, merge_lora: bool = False) -> None:
        """Write the model or the adapter to a new folder, without resume state."""
        world, source, config, target = self._world, self._setup.source, self.config, Path(folder)
        if world.from_main(lambda: is_taken(target)):
            raise UserError(f"{target} is not empty. Export to a new folder.")
        is_whole = merge_lora or source.blueprint.lora is None
        if not is_whole and (source.base is None or source.megatron):
            raise UserError("This adapter's base weights are in no folder. Use merge_lora=True.")
        template = chat_template_to_export(self.tokenizer)
        exporter = Exporter(
            source, config.torch_dtype, config.max_shard_size, template, world.group
        )
        state = self._engine.changing_state()
        mine = [
            Piece(name, s.box, value) for name, s, value in state if s.owned and value is s.value
        ]
        with folders.appearing_whole(target, world) as draft:
            scratch = draft / "pieces"
            with folders.writing_together(target, world):
                scratch.mkdir(exist_ok=True)
                write_pieces(scratch, "weights", world.rank, mine)
            with folders.writing_together(target, world):
                weights = FirstOf([Pieces(scratch, "weights"), source.weights(config.seed)])
                (exporter.write_model if is_whole else exporter.write_adapter)(draft, weights)
            if world.is_main:
                shutil.rmtree(scratch)

    def stop(self, reason: str = "a callback asked for it") -> None:
        """From a callback, on any one rank: end the run after this step, with a checkpoint."""
        self._stop_reason = reason

    def _checked(self, examples: Sequence[Example]) -> list[Sample]:
        spec = self._engine.blueprint.spec
        for number, example in enumerate(examples):
            if (
                not len(example)
                or example.tokens.min() < 0
                or example.tokens.max() >= spec.vocab_size
            ):
                raise UserError(
                    f"Example {number} needs token ids from 0 to {spec.vocab_size - 1}."
                )
            if spec.rotary is None and len(example) > spec.max_positions:
                raise UserError(f"Example {number} is longer than {spec.max_positions} tokens.")
        if not examples or examples[0].part:
            raise UserError("Give at least one example, and all the documents of each row.")
        return [tuple(examples[row.start : row.stop]) for row in rows_of(examples)]


def open_session(world: World, config: Config, objective: TokenObjective | None) -> Session:
    with world.first_rank_first():
        source = open_model(config, with_weights=not config.from_scratch)
    setup = build.prepare(world, source, config, world.broadcast(datetime.date.today()))
    steps = setup.data.total_steps if setup.data else config.train_iters
    schedule = Schedule.of(setup.config, steps)
    tune_allocator(world.device, setup.microbatch_tokens)
    blueprint = setup.source.blueprint
    engine = build.training_engine(world, blueprint, setup.placement, setup.config, schedule)
    report_kernels(world, engine.kernels, failures_only=True)
    engine.store.load(setup.source.weights(config.seed))
    build.add_reference(engine, setup)
    world.barrier()
    return Session(world, setup, engine, objective)
