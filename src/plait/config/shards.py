"""The settings of `plait shards`."""

from plait.config.base import PathText, Settings, TextList, setting
from plait.config.data import Renames


class ShardsSettings(Settings):
    topic = "shards"

    dataset: TextList = setting(..., "files of conversations, for the training split", min_length=1)
    val_dataset: TextList = setting([], "the same, for the validation split")
    output_dir: PathText = setting(..., "the folder to write, which must be new or empty")
    columns: Renames = setting({}, """renames columns, as JSON: '{"my_column": "images"}'""")
    vision_root: PathText | None = setting(
        None, "the folder that holds every image; unset, that of the first --dataset"
    )
    samples_per_shard: int = setting(10_000, "rows in each .tar file", ge=1)


class ShardsConfig(ShardsSettings):
    """All of the command's settings."""
