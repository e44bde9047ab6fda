"""The Python counterpart of `plait sft` and `plait pt`."""

from pathlib import Path
from typing import TYPE_CHECKING

from plait.config import Config
from plait.errors import UserError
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

        With `nproc_per_node` above 1 this starts processes, which import the calling script: put
        the call under `if __name__ == "__main__":`.
        """
        return run_on_ranks(_train, self.config.nproc_per_node, self.config)


def _train(world: "World", config: Config) -> Path:
    from plait.train.run import train  # a launcher of local ranks has no need of torch

    return train(world, config)
