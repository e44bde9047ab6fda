"""`plait plan`."""

from collections.abc import Sequence

from plait.cli.settings import read_settings
from plait.config.commands import PlanConfig


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(PlanConfig, command, flags)
    from plait.terminal import say
    from plait.train.planning.report import plan

    lines, any_fits = plan(config)
    say(*lines)
    return 0 if any_fits else 1
