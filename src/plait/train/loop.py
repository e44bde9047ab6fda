"""The training loop. It knows steps, logs, evaluation and saving, and nothing of the layout."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from plait.config import Config
from plait.data import Batch, Data
from plait.errors import PlaitError
from plait.objectives.objective import Objective
from plait.optim.optimizer import Update
from plait.parallel.world import World
from plait.train.engine import Engine
from plait.train.evaluation import evaluate
from plait.train.metrics import Record, Window, finite_or_none, peak_memory_gib
from plait.train.reporters.reporter import Reporter, StepReport
from plait.train.saving import Saver
from plait.train.state import RunState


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
    checkpoint: Path | None = None  # the latest
    _clock: float = field(default=0.0, init=False)

    def run(self) -> None:
        config, state = self.config, self.state
        batches = self.data.train_batches(state.cursor)
        self._clock = time.perf_counter()
        batch = next(batches, None)
        while batch is not None:
            update = self._step(batch)
            batch = next(batches, None)  # a stream's end is known only by looking ahead
            is_last = batch is None
            self._count_time()

            if is_last or state.step == 1 or state.step % config.logging_steps == 0:
                self._log_training(update)
            self._stop_if_diverged(update)
            if is_last or state.step % (config.eval_steps or config.save_steps) == 0:
                self._evaluate()
            if is_last or state.step % config.save_steps == 0:
                self._save()
            self._clock = time.perf_counter()

    def _step(self, batch: Batch) -> Update:
        state = self.state
        stats = self.engine.forward_backward(batch.samples, self.objective)
        update = self.engine.optim_step()

        state.step, state.epoch, state.cursor = state.step + 1, batch.epoch, batch.cursor
        tokens = sum(len(example) for sample in batch.samples for example in sample)
        state.window.steps += 1
        state.window.tokens += tokens
        if not update.was_skipped:
            state.window.sums.add(stats)
        loss = float(stats["loss"].total.sum() / stats["loss"].weight.sum())
        report = StepReport(
            state.step,
            loss,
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
        record = window.sums.means(self.data.names) | {
            "grad_norm": finite_or_none(update.grad_norm),
            **update.learning_rates,
            "epoch": state.epoch,
            "tokens": window.tokens,
            "step_time": window.seconds / window.steps,
            "tokens_per_second": window.tokens / window.seconds,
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
            kept = f" The last checkpoint is {self.checkpoint}." if self.checkpoint else ""
            raise PlaitError(
                f"Stopped at step {self.state.step}: the gradients of {in_a_row} steps in a row "
                f"were not finite. Check the weights, or lower --lr.{kept}"
            )

    def _evaluate(self) -> None:
        if self.data.val_names:
            self._log(evaluate(self.engine, self.objective, self.data))

    def _log(self, record: Record) -> None:
        for reporter in self.reporters:
            reporter.on_log({"step": self.state.step, **record})

    def _save(self) -> None:
        self.checkpoint = self.saver.save(self.engine, self.state)
        for reporter in self.reporters:
            reporter.on_save(self.checkpoint)
