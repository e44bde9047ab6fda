"""The training loop. It knows steps, evaluation, saving and stopping, and nothing of the layout."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from plait.config import Config
from plait.data import Batch, Data
from plait.errors import PlaitError
from plait.objectives.objective import Objective
from plait.optim.optimizer import Update
from plait.parallel.world import World
from plait.train import devices
from plait.train.best import unknown_metric
from plait.train.callbacks import Hooks
from plait.train.engine import Engine
from plait.train.evaluation import evaluate
from plait.train.flops import FlopCounter
from plait.train.metrics import Record, Window, finite_or_none, means_of, peak_memory_gib
from plait.train.passes import Share
from plait.train.prefetch import Prefetcher
from plait.train.profiling import profiled
from plait.train.reporters.reporter import Reporter, StepReport
from plait.train.saving import Saver
from plait.train.state import RunState
from plait.train.stopping import Rule, Stop, agree

# How often the ranks ask each other whether to stop, while one of them waits for its batch.
_POLL_SECONDS = 0.5
_STILL_READING = Stop("the next batch is still being read")


@dataclass(frozen=True)
class _Prepared:
    """A step, with all of the host's work on its batch done."""

    batch: Batch
    share: Share
    flops: float  # were no token left out


@dataclass
class Loop:
    world: World
    config: Config
    engine: Engine
    objective: Objective
    data: Data
    state: RunState
    saver: Saver
    reporters: Sequence[Reporter]  # only the main rank has any
    stop_rules: Sequence[Rule]
    hooks: Hooks
    _clock: float = field(default=0.0, init=False)

    def __post_init__(self) -> None:
        self._count_flops = FlopCounter(self.engine.blueprint)
        device, dtype = self.world.device, self.engine.dtype
        self._peak_tflops = self.config.peak_tflops or devices.peak_tflops(device, dtype)

    def run(self) -> Stop | None:
        """To the end of the data, or to the stop that it returns. Either way it saves."""
        with Prefetcher(self._prepare(), self.world.device) as feed:
            return self._run(feed)

    def _prepare(self) -> Iterator[_Prepared]:
        """It runs on the prefetcher's thread, one step ahead."""
        for batch in self.data.train_batches(self.state.cursor):
            share = self.engine.share(batch.samples, self.objective)
            yield _Prepared(batch, share, self._count_flops(batch.samples))

    def _run(self, feed: Prefetcher[_Prepared]) -> Stop | None:
        config, state, device = self.config, self.state, self.world.device
        first_step, waited = state.step + 1, 0.0
        warms_up = device.type == "cuda" or devices.compiles(config, device)
        for prepared in feed:
            step, is_last = state.step + 1, prepared.batch.is_last
            if warms_up and step == first_step:
                self.engine.warm_up(prepared.share, self.objective)
            self._clock = time.perf_counter() - waited
            is_traced = config.profile and (
                step == first_step + 1 or (step == first_step and is_last)
            )
            folder = Path(config.output_dir, "profile")
            with profiled(self.world, folder, step) if is_traced else nullcontext():
                update = self._step(prepared)
                self._count_time()  # a trace takes longer to write than its step to run
            state.is_complete = is_last

            if is_last or step == 1 or step % config.logging_steps == 0:
                self._log_training(update)
            self._stop_if_diverged(update)
            is_save_step = is_last or step % config.save_steps == 0
            if is_last or step % (config.eval_steps or config.save_steps) == 0:
                self._evaluate(competes=is_save_step or config.seeks_best)
            began = time.perf_counter()
            stop = None if is_last else self._wait_for_batch_or_stop(feed)
            waited = time.perf_counter() - began  # It counts towards the next step's time.
            if is_last or stop or is_save_step or state.best.step == step:
                self._save(stop)
            self._report_save(wait=False)
            if stop is not None:
                return stop
        return None

    def _wait_for_batch_or_stop(self, feed: Prefetcher[_Prepared]) -> Stop | None:
        """No rank begins a step until all have its batch, so a slow reader holds up no stop."""
        rules = [*self.stop_rules, lambda: None if feed.is_ready(_POLL_SECONDS) else _STILL_READING]
        while (stop := agree(self.world, rules)) == _STILL_READING:
            pass
        return stop

    def _step(self, prepared: _Prepared) -> Update:
        state, batch, tokens = self.state, prepared.batch, prepared.share.tokens[0]
        stats, update = self.engine.step(prepared.share, self.objective)

        state.step, state.epoch, state.cursor = state.step + 1, batch.epoch, batch.cursor
        state.window.steps += 1
        state.window.tokens += tokens
        spared = self._count_flops.spared(*self.engine.tokens_left_out())
        state.window.flops += prepared.flops - spared
        if not update.was_skipped:
            state.window.sums.add(stats)
        metrics = means_of(stats, self.data.names)
        self.hooks.call(
            "on_step", metrics | {"grad_norm": update.grad_norm, **update.learning_rates}
        )
        report = StepReport(
            state.step,
            math.nan if metrics["loss"] is None else metrics["loss"],
            tokens / (time.perf_counter() - self._clock),
            peak_memory_gib(self.world.device),
            update.was_skipped,
        )
        for reporter in self.reporters:
            reporter.on_step(report)
        return update

    def _count_time(self) -> None:
        self.state.window.seconds += time.perf_counter() - self._clock

    def _log_training(self, update: Update) -> None:
        state, window = self.state, self.state.window
        tflops = window.flops / window.seconds / self.world.size / 1e12
        record = window.sums.means(self.data.names) | {
            "grad_norm": finite_or_none(update.grad_norm),
            **update.learning_rates,
            "epoch": state.epoch,
            "tokens": window.tokens,
            "step_time": window.seconds / window.steps,
            "tokens_per_second": window.tokens / window.seconds,
            "tflops": tflops,
            "mfu": tflops / self._peak_tflops,
            "peak_memory_gib": max(self.world.gather(peak_memory_gib(self.world.device))),
            "skipped_steps": state.counters.skipped,
        }
        if self.engine.optimizer is not None and self.engine.optimizer.scales_loss:
            record["loss_scale"] = state.counters.loss_scale
        state.window = Window()
        self._log(record)

    def _stop_if_diverged(self, update: Update) -> None:
        in_a_row = self.state.counters.skipped_in_a_row
        if update.was_skipped and in_a_row >= self.config.max_skipped_steps:
            self._report_save(wait=True)
            kept = f" The last checkpoint is {self.saver.latest}." if self.saver.latest else ""
            raise PlaitError(
                f"Stopped at step {self.state.step}: the gradients of {in_a_row} steps in a row "
                f"were not finite. Check the weights, or lower --lr.{kept}"
            )

    def _evaluate(self, competes: bool) -> None:
        if self.data.val_names:
            record = evaluate(self.engine, self.objective, self.data)
            self.hooks.call("on_evaluate", record)
            self._log(record)
            if self.config.seeks_best and self.world.broadcast(
                self.state.best.metric not in record
            ):
                raise unknown_metric(self.config, record)
            if competes:  # the main rank's figures, lest the last digit divide the ranks
                self.state.best.compare(self.state.step, self.world.broadcast(record))

    def _log(self, record: Record) -> None:
        for reporter in self.reporters:
            reporter.on_log({"step": self.state.step, **record})
        self.hooks.call("on_log", {"step": self.state.step, **record})

    def _save(self, stop: Stop | None) -> None:
        config, state = self.config, self.state
        if stop is not None:
            state.is_complete = stop.is_final
        is_pause = stop is not None and not stop.is_final
        self._report_save(wait=True)
        self.saver.start(
            self.engine,
            state,
            with_optimizer=is_pause or not config.no_save_optim,
            in_background=config.async_save and not (is_pause or state.is_complete),
        )

    def _report_save(self, wait: bool) -> None:
        if (checkpoint := self.saver.collect(wait=wait)) is not None:
            for reporter in self.reporters:
                reporter.on_save(checkpoint)
            self.hooks.call("on_save", checkpoint)
