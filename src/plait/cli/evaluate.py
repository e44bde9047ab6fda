"""`plait eval`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from plait.cli.settings import read_settings
from plait.config import EvalConfig
from plait.errors import UserError
from plait.parallel.launch import run_on_ranks

if TYPE_CHECKING:
    from plait.parallel.world import World


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(EvalConfig, command, flags)
    if not (config.val_dataset or config.dataset):
        raise UserError("--val_dataset is required: the data to evaluate on.")
    run_on_ranks(_evaluate, config.nproc_per_node, config)
    return 0


def _evaluate(world: "World", config: EvalConfig) -> None:
    from plait.train.evaluation import evaluate_model

    metrics = evaluate_model(world, config)
    if world.is_main:
        print(json.dumps(metrics), flush=True)
