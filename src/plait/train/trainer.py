"""The Python counterpart of `plait sft`, `plait pt` and `plait dpo`."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from plait.config import Config
from plait.errors import Stopped, UserError
from plait.parallel.launch import run_on_ranks
from plait.train.callbacks import Callback

if TYPE_CHECKING:
    from plait.objectives.tokens import TokenObjective
    from plait.parallel.world import World
    from plait.train.session import Session

T = TypeVar("T")


class Trainer:
    """With `nproc_per_node` above 1, its methods start processes that import the calling script.

    Call them under `if __name__ == "__main__":`, and define what you pass at the top of a module.
    """

    def __init__(
        self,
        config: Config,
        *,
        objective: TokenObjective | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self.config, self._objective, self._callbacks = config, objective, tuple(callbacks)

    def train(self) -> Path:
        """Train, or continue from the last checkpoint. Returns the final checkpoint's folder.

        A run that a signal or its time limit cuts short saves, and then raises `Stopped`.
        """
        if not self.config.dataset:
            raise UserError("--dataset is required: the data to train on.")
        outcome = run_on_ranks(self._train, self.config.nproc_per_node, time.time())
        if isinstance(outcome, Stopped):
            raise outcome
        return outcome

    def run(self, function: Callable[[Session], T]) -> T:
        """Load the model and call `function` on every rank, to step by hand.

        Returns the main rank's result; under torchrun, this rank's.
        """
        return run_on_ranks(self._run, self.config.nproc_per_node, function)

    # These import late, since a launcher of local ranks has no need of torch.

    def _train(self, world: World, started: float) -> Path | Stopped:
        from plait.train.run import train

        return train(world, self.config, started, self._objective, self._callbacks)

    def _run(self, world: World, function: Callable[[Session], T]) -> T:
        from plait.train.devices import determinism
        from plait.train.session import open_session

        with determinism(self.config):
            return function(open_session(world, self.config, self._objective))
