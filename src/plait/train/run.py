"""One rank's whole training run: every check first, then weights, then the loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from plait.checkpoint import folders
from plait.checkpoint.export import Exporter
from plait.checkpoint.files import write_json
from plait.checkpoint.source import open_model
from plait.config import Config
from plait.data import Data, chat_template_to_export
from plait.errors import UserError
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.train import build, reporters
from plait.train.allocator import keep_freed_memory
from plait.train.loop import Loop
from plait.train.placement import Placement, compute_dtype
from plait.train.reporters.console import say, show_summary
from plait.train.saving import Saver, restore
from plait.train.state import Identity, RunState, check_same_run, find_checkpoint, load_state


def train(world: World, config: Config) -> Path:
    """Returns the last checkpoint."""
    reporters.check_installed(config)
    checkpoint, state = world.broadcast(_starting_point(config) if world.is_main else (None, None))
    assert state is not None
    with world.first_rank_first():
        source = open_model(config, with_weights=not config.from_scratch)
    source, config = build.choose_tuner(source, config)
    placement = Placement.of(config, source.blueprint.spec, world.size)
    dtype = compute_dtype(config.torch_dtype, world.device)
    tokenizer = build.open_tokenizer(source, config)
    data = build.open_data(world, source, tokenizer, config, state.started)
    schedule = Schedule.of(config, data.total_steps)
    identity = Identity.of(config, source.fingerprint(), data.fingerprint, schedule)
    if checkpoint is not None:
        check_same_run(state, identity, checkpoint)
    state.identity = identity

    with ExitStack() as cleanup:
        settings = _resolved(config, data)
        if world.is_main:
            cleanup.enter_context(_claim(Path(config.output_dir)))
            write_json(Path(config.output_dir) / "args.json", settings)
            notes = _notes(config, data, state, checkpoint)
            show_summary(config.model, source, placement, world.device, dtype, data, notes)
        template = chat_template_to_export(tokenizer)
        exporter = Exporter(source, config.torch_dtype, template, world.group)
        saver = Saver(world, config, exporter, settings).with_saved_base()
        if checkpoint is not None:
            if world.broadcast(not folders.merged_path(checkpoint).exists()):
                saver.merge(checkpoint)
            if next(data.train_batches(state.cursor), None) is None:
                if world.is_main:
                    say(f"The run is already complete: {checkpoint}")
                return checkpoint

        keep_freed_memory(world.device)
        engine = build.training_engine(world, source.blueprint, placement, config, schedule)
        assert engine.optimizer is not None
        if checkpoint is None:
            engine.store.load(source.weights(config.seed))
            state.counters = engine.optimizer.counters
        else:
            restore(engine, source.weights(config.seed), checkpoint, state)
        active = reporters.start(cleanup, config, settings, state, data) if world.is_main else []
        world.barrier()
        objective = build.objective_for(config, source.blueprint, data)
        loop = Loop(world, config, engine, objective, data, state, saver, active, checkpoint)
        loop.run()
    assert loop.checkpoint is not None
    return loop.checkpoint


def _starting_point(config: Config) -> tuple[Path | None, RunState | None]:
    checkpoint = find_checkpoint(config)
    return checkpoint, RunState() if checkpoint is None else load_state(checkpoint)


def _resolved(config: Config, data: Data) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"lr": config.peak_lr, "max_length": data.max_length}


def _notes(config: Config, data: Data, state: RunState, checkpoint: Path | None) -> list[str]:
    steps = "until the data ends" if data.total_steps is None else f"{data.total_steps} steps"
    unit = "packs" if config.packing else "examples"
    notes = [f"{steps} of {config.global_batch_size} {unit}, into {config.output_dir}"]
    if checkpoint is not None:
        notes.append(f"continuing after step {state.step}, from {checkpoint}")
    return notes


@contextmanager
def _claim(output_dir: Path) -> Iterator[None]:
    """The lock dies with its process, so a killed run never blocks the next."""
    lock = filelock.FileLock(output_dir / ".lock")
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another run is writing to {output_dir}.") from None
    except OSError as error:
        raise UserError(f"--output_dir {output_dir} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()
