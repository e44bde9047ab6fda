"""`plait export`."""

from collections.abc import Sequence

from plait.cli.settings import read_settings
from plait.config import ExportConfig


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(ExportConfig, command, flags)

    from plait.train.exporting import export

    print("\n".join(export(config)))
    return 0
