"""One rank's whole training run: every check first, then weights, then the loop."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from plait.checkpoint import folders, output_dir
from plait.checkpoint.export import Exporter
from plait.checkpoint.files import json_bytes, replace_file
from plait.checkpoint.source import open_model
from plait.config import Config
from plait.data import Data, chat_template_to_export
from plait.errors import Stopped, UserError
from plait.objectives.tokens import TokenObjective
from plait.optim.schedule import Schedule
from plait.parallel.world import World
from plait.terminal import note, say
from plait.train import build, devices, reporters, resuming, stopping, tasks
from plait.train.allocator import tune_allocator
from plait.train.best import check_metric
from plait.train.callbacks import Callback, Hooks
from plait.train.loop import Loop
from plait.train.planning.fitting import explaining_exhaustion
from plait.train.reporters.console import show_summary
from plait.train.reporters.kernels import report_kernels
from plait.train.restoring import restore_optimizer, trained_weights
from plait.train.saving import Saver
from plait.train.session import Session
from plait.train.state import Identity, RunState, check_same_run
from plait.train.writing import Writer


def train(
    world: World,
    config: Config,
    started: float | None = None,
    objective: TokenObjective | None = None,
    callbacks: Sequence[Callback] = (),
) -> Path | Stopped:
    """The last checkpoint of a complete run. `started` is when its time limit began."""
    with devices.determinism(config), ExitStack() as cleanup:
        return _train(world, config, started or time.time(), objective, callbacks, cleanup)


def _train(
    world: World,
    config: Config,
    started: float,
    users_objective: TokenObjective | None,
    callbacks: Sequence[Callback],
    cleanup: ExitStack,
) -> Path | Stopped:
    reporters.check_installed(config)
    in_use = [Path(name) for name in (config.model, *config.adapters)]
    config, notes = resuming.apply_finetune(config)
    folder = Path(config.output_dir)
    # A new folder is made only once the checks have passed.
    if is_claimed := world.is_main and folder.exists():
        cleanup.enter_context(output_dir.claim(folder))
    start = resuming.find_start(world, config)
    checkpoint, state = start.checkpoint, start.state
    config = resuming.with_its_microbatches(start, config, world.device.type)

    with world.first_rank_first():
        source = open_model(config, with_weights=not config.from_scratch)
    setup = build.prepare(world, source, config, state.started)
    source, config, placement, data = setup.source, setup.config, setup.placement, setup.data
    assert data is not None
    cleanup.enter_context(explaining_exhaustion(config, world.device))
    objective = setup.objective(users_objective)
    schedule = Schedule.of(config, data.total_steps)
    identity = Identity.of(config, setup.fingerprint(), data.fingerprint, schedule)
    state.best = state.best.judged_as(config)
    check_metric(config, state.best, objective, data, may_grow=bool(callbacks))
    is_complete = keeps_optimizer = False
    if checkpoint is not None:
        check_same_run(state, identity, checkpoint)
        is_complete = _is_complete(config, data, state)
        keeps_optimizer = is_complete or resuming.choose_optimizer_state(start, config)
        anew = "" if keeps_optimizer else ", with a NEW optimizer state"
        notes.append(f"continuing after step {state.step}, from {checkpoint}{anew}")
    state.identity = identity

    settings = _resolved(config, data)
    if world.is_main:
        if not is_claimed:
            cleanup.enter_context(output_dir.claim(folder))
            if folders.list_checkpoints(folder):
                raise UserError(f"Another run has written to {folder} since this one started.")
        for damaged, damage in start.damaged.items():
            note(f"{damage}. Passing over it, and keeping it as {output_dir.set_aside(damaged)}.")
        replace_file(folder / "args.json", json_bytes(settings))
        notes = [_describe(config, data), *notes, *setup.notes, *tasks.pooling_notes(source, data)]
        show_summary(config.model, source, placement, world.device, setup.dtype, data, notes)
    _check_shared(world, folder)
    template = chat_template_to_export(setup.tokenizer)
    exporter = Exporter(source, config.torch_dtype, config.max_shard_size, template, world.group)
    writer = Writer(world, config, exporter, settings, in_use).with_saved_base()
    if checkpoint is not None and resuming.is_own(checkpoint, config):
        writer.follow_up(checkpoint, state, is_new=False)
    if checkpoint is not None and is_complete:
        if world.is_main:
            say(f"The run is already complete: {checkpoint}")
        return checkpoint

    tune_allocator(world.device, setup.microbatch_tokens)
    engine = build.training_engine(world, source.blueprint, placement, config, schedule)
    assert engine.optimizer is not None
    report_kernels(world, engine.kernels)
    if checkpoint is None:
        engine.store.load(source.weights(config.seed))
        state.counters = engine.optimizer.counters
    else:
        engine.store.load(source.weights(config.seed), trained_weights(checkpoint, source, config))
        restore_optimizer(engine, checkpoint if keeps_optimizer else None, state)
    build.add_reference(engine, setup)
    session = Session(world, setup, engine, users_objective)

    with ExitStack() as running:
        active = reporters.start(running, config, settings, state, data) if world.is_main else []
        saver = running.enter_context(Saver(writer, checkpoint))
        world.barrier()  # until here a signal ends the run at once, since there is nothing to lose
        signals = cleanup.enter_context(stopping.listen_for_signals(world).caught())
        rules: list[stopping.Rule] = [
            partial(stopping.no_improvement, config, state.best),
            lambda: stopping.asked(session._stop_reason),
            partial(stopping.signalled, signals),
        ]
        if minutes := config.exit_duration_in_mins:
            rules.append(stopping.TimeLimit(minutes, started, saver.seconds_needed))
        hooks = Hooks(callbacks, session)
        hooks.call("on_train_begin")
        stop = Loop(
            world, config, engine, objective, data, state, saver, active, rules, hooks
        ).run()
    hooks.call("on_train_end")
    assert saver.latest is not None
    if world.is_main:
        if config.streaming:  # only now is it known how many rows were dropped
            say(*data.counts())
        _say_how_it_ended(state, stop, saver.latest)
    return saver.latest if stop is None or stop.is_final else Stopped(stop.exit_code, saver.latest)


def _is_complete(config: Config, data: Data, state: RunState) -> bool:
    has_stopped_early = stopping.no_improvement(config, state.best) is not None
    return has_stopped_early or next(data.train_batches(state.cursor), None) is None


def _resolved(config: Config, data: Data) -> dict[str, Any]:
    return config.model_dump(mode="json") | {"lr": config.peak_lr, "max_length": data.max_length}


def _describe(config: Config, data: Data) -> str:
    steps = "until the data ends" if data.total_steps is None else f"{data.total_steps} steps"
    unit = "packs" if config.packing else "examples"
    return f"{steps} of {config.global_batch_size} {unit}, into {config.output_dir}"


def _check_shared(world: World, folder: Path) -> None:
    """Or else the first save would fail, hours from now."""
    world.barrier()
    # Listing refreshes a network file system's view, where a look-up may come from its cache.
    if not all(seen := world.gather(any(folder.glob("args.*")))):
        raise UserError(
            f"Rank {seen.index(False)} does not see what rank 0 wrote to {folder}. "
            "--output_dir must be on a file system that all machines share."
        )


def _say_how_it_ended(state: RunState, stop: stopping.Stop | None, checkpoint: Path) -> None:
    if stop is not None:
        say(f"Stopped after step {state.step}: {stop.reason}.")
    if stop is not None and not stop.is_final:
        say(f"Run the same command again to continue from {checkpoint}.")
    elif (best := state.best).step is not None:
        path = folders.checkpoint_path(checkpoint.parent, best.step)
        place = f": {path}" if path.exists() else ""
        say(f"The best {best.metric} was {best.value:.4f}, at step {best.step}{place}")
