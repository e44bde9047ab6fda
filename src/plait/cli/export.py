"""`plait export`."""

from collections.abc import Sequence

from plait.cli.settings import read_settings
from plait.config import ExportConfig


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(ExportConfig, command, flags)

    from plait.train.exporting import export

    source = export(config)
    if source.adapter is not None and not config.merge_lora:
        print(f"wrote the adapter to {config.output_dir}; --merge_lora true writes a whole model")
        return 0
    if unused := source.unused_tensors:
        print(f"kept {len(unused)} tensors that Plait does not use, such as {unused[0]}")
    print(f"wrote the model to {config.output_dir}")
    return 0
