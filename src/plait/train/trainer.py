"""The Python counterpart of `plait sft` and `plait pt`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from plait.config import Config
from plait.errors import Stopped, UserError
from plait.parallel.launch import run_on_ranks

if TYPE_CHECKING:
    from plait.parallel.world import World


class Trainer:
    def __init__(self, config: Config) -> None:
        if not config.dataset:
            raise UserError("--dataset is required: the data to train on.")
        self.config = config

    def train(self) -> Path:
        """Train, or continue from the last checkpoint. Returns the final checkpoint's folder.

        A run that a signal or its time limit cuts short saves, and then raises `Stopped`.

        With `nproc_per_node` above 1 this starts processes, which import the calling script: put
        the call under `if __name__ == "__main__":`.
        """
        outcome = run_on_ranks(_train, self.config.nproc_per_node, self.config, time.time())
        if isinstance(outcome, Stopped):
            raise outcome
        return outcome


def _train(world: "World", config: Config, started: float) -> Path | Stopped:
    from plait.train.run import train  # a launcher of local ranks has no need of torch

    return train(world, config, started)
