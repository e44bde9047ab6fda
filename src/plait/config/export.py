"""Flags of `plait export`."""

from typing import Any

from pydantic import ByteSize

from plait.config.base import PathText, Settings, setting


def shard_size_setting() -> Any:
    text = "the most in one file of a model's weights, such as 500MB or 2GiB"
    return setting("5GB", text, defines_run=False, validate_default=True, gt=0)


class ExportSettings(Settings):
    topic = "export"

    output_dir: PathText = setting(..., "the folder to write, which must be new or empty")
    merge_lora: bool = setting(False, "merge the adapter into a copy of its base model")
    to_mcore: bool = setting(False, "write a Megatron torch_dist checkpoint")
    max_shard_size: ByteSize = shard_size_setting()
