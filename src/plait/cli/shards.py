"""`plait shards`."""

import shlex
from collections.abc import Sequence

from plait.cli.settings import read_settings
from plait.config.shards import ShardsConfig


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(ShardsConfig, command, flags)
    from plait.data.report import plural
    from plait.data.shard_writing import write_shards

    counts, root = write_shards(config)
    rows, shards = plural(sum(counts.values()), "row"), plural(len(counts), "shard")
    words = ["--dataset", config.output_dir, "--vision_root", str(root)]
    words += ["--val_dataset", config.output_dir] if config.val_dataset else []
    print(f"wrote {rows} in {shards}. Train on them with\n  {shlex.join(words)}")
    return 0
