"""The first step of every subcommand."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from plait.cli import COMMANDS
from plait.config.flags import S, parse


def read_settings(kind: type[S], command: str, flags: Sequence[str], **fixed: Any) -> S:
    """Parse the flags, and tell the user of those that have no effect."""
    summary = COMMANDS[command][1]
    description = f"{summary[0].upper()}{summary[1:]}."
    settings, notices = parse(kind, flags, command=command, description=description, fixed=fixed)
    if os.environ.get("RANK", "0") == "0":
        for notice in (*notices, *settings.notices()):
            print(f"note: {notice}", file=sys.stderr)
    return settings
