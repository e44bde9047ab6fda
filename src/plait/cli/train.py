"""`plait sft`, `plait pt` and `plait dpo`."""

from collections.abc import Sequence

from plait.cli.settings import read_settings
from plait.config import Config
from plait.train.trainer import Trainer


def run(command: str, flags: Sequence[str]) -> int:
    Trainer(read_settings(Config, command, flags, stage=command)).train()
    return 0
