"""Where a run's progress goes: the console, logging.jsonl, and optional trackers."""

from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from plait.config import Config
from plait.data import Data
from plait.errors import UserError
from plait.train.reporters.console import console_reporter
from plait.train.reporters.log_file import LogFile
from plait.train.reporters.reporter import Reporter
from plait.train.reporters.trackers import TensorBoard, WeightsAndBiases
from plait.train.state import RunState


def check_installed(config: Config) -> None:
    for name in config.report_to:
        if name != "none" and find_spec(name) is None:
            raise UserError(f"--report_to {name} needs the package: pip install {name}")


def start(
    cleanup: ExitStack, config: Config, settings: dict[str, Any], state: RunState, data: Data
) -> list[Reporter]:
    output_dir = Path(config.output_dir)
    started: list[Reporter] = []

    def add(reporter: Reporter) -> None:
        started.append(cleanup.enter_context(closing(reporter)))

    add(LogFile(output_dir, state.step))
    if "tensorboard" in config.report_to:
        add(TensorBoard(output_dir, state.step))
    if "wandb" in config.report_to:
        add(WeightsAndBiases(config, settings, state.run_id))
    add(console_reporter(state.step, data.total_steps))
    return started
