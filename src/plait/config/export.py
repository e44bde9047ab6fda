"""Flags of `plait export`."""

from plait.config.base import PathText, Settings, setting


class ExportSettings(Settings):
    topic = "export"

    output_dir: PathText = setting(..., "the folder to write, which must be new or empty")
    merge_lora: bool = setting(False, "merge the adapter into a copy of its base model")
