"""Writes conversations as Energon's ChatML shards, which hold paths and no pixels."""

import io
import json
import pickle
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from plait import drafts
from plait.config.shards import ShardsConfig
from plait.data.conversation import Conversation
from plait.data.media import frames
from plait.data.media.placing import SECONDS_PER_FRAME, frames_of, locator_for, sources_of
from plait.data.readers.shards import FIELD_MAP, META_FOLDER
from plait.data.records import BadRow, Record
from plait.data.rows import checked_renames, read_row
from plait.data.sources import Source, find_sources
from plait.errors import UserError

Sample = dict[str, bytes]  # by kind of member

_SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
_DESCRIPTION = {
    "__module__": "tools.datasets.qwenvl.data.energon.chatml",  # FlagScale's reader
    "__class__": "ChatMLWebdataset",
    "field_map": FIELD_MAP,
}


def write_shards(config: ShardsConfig) -> tuple[dict[str, int], Path]:
    """Each shard's number of samples, and the folder that their paths start from."""
    target = drafts.new_output_dir(config.output_dir)
    splits = {
        "train": find_sources(config.dataset, "--dataset"),
        "val": find_sources(config.val_dataset, "--val_dataset"),
    }
    if sampled := next((s for s in chain(*splits.values()) if s.rows), None):
        raise UserError(f"{sampled.spec}#{sampled.rows}: shards take every row. Leave out the #.")
    root = Path(config.vision_root or splits["train"][0].files[0].parent).resolve()
    draft = drafts.draft_path(target)
    counts: dict[str, int] = {}
    try:
        with drafts.writing(target):
            drafts.begin(draft)
            parts = {
                split: _write_split(draft, _samples(sources, root, config), counts, config)
                for split, sources in splits.items()
            }
            if not parts["train"]:
                raise UserError(f"{config.dataset[0]} has no rows.")
            _describe(draft / META_FOLDER, parts | {"test": []}, counts)
            drafts.publish(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return counts, root


def _samples(sources: Iterable[Source], root: Path, config: ShardsConfig) -> Iterator[Sample]:
    renames = checked_renames(config.columns)
    for record in (record for source in sources for record in source.records()):
        try:
            yield _sample(read_row(record, renames)[0], record, root, config.vision_root)
        except BadRow as error:
            raise UserError(f"{record.place}: {error}.") from None


def _sample(row: Any, record: Record, root: Path, vision_root: str | None) -> Sample:
    if not isinstance(row, Conversation):
        raise BadRow("shards hold conversations, and this row is not one")
    roles = [message["role"] for message in row.messages]
    paired = roles[roles[0] == "system" :]
    has_more = any(message.keys() - {"role", "content", "media"} for message in row.messages)
    has_weights = any(weight is not None for weight in row.weights)
    if paired != ["user", "assistant"] * (len(paired) // 2) or row.tools or has_more or has_weights:
        raise BadRow("ChatML holds a system prompt and pairs of turns, with no tools or weights")
    paths: dict[str, list[Any]] = {"image": [], "video": []}
    for kind, source in chain(*sources_of(row)):
        found = frames_of(kind, source, locator_for(record.file, vision_root))
        relative = [_relative(frame, root) for frame in found]
        even = relative + relative[-1:] * (len(relative) % 2)  # as the format demands
        paths[kind].append(relative[0] if kind == "image" else even)
    turns = [{"from": _SPEAKERS[m["role"]], "value": m["content"]} for m in row.messages]
    intervals = (row.frame_intervals + [SECONDS_PER_FRAME] * len(paths["video"]))[
        : len(paths["video"])
    ]
    return {
        "jpgs": pickle.dumps(paths["image"], protocol=4),
        "videos": pickle.dumps(paths["video"], protocol=4),
        "json": json.dumps({"conversations": turns, "second_per_grid_ts": intervals}).encode(),
    }


def _relative(frame: str, root: Path) -> str:
    if frame.startswith(frames.EMBEDDED):
        raise BadRow("shards hold paths, and this image is embedded. Train on the file itself")
    frames.inspect(frame)
    if not (path := Path(frame).resolve()).is_relative_to(root):
        raise BadRow(f"the image {frame} lies outside {root}. Give a --vision_root that holds it")
    return path.relative_to(root).as_posix()


def _write_split(
    folder: Path, samples: Iterator[Sample], counts: dict[str, int], config: ShardsConfig
) -> list[str]:
    names = []
    while chunk := list(islice(samples, config.samples_per_shard)):
        names.append(f"pretrain-{len(counts)}.tar")
        _write_shard(folder / names[-1], chunk, first_key=sum(counts.values()))
        counts[names[-1]] = len(chunk)
    return names


def _write_shard(path: Path, samples: list[Sample], first_key: int) -> None:
    """Its index has the offset of each sample, and of the last one's end."""
    offsets = [0]
    with tarfile.open(path, "w") as shard:
        for key, sample in enumerate(samples, first_key):
            for kind, content in sample.items():
                member = tarfile.TarInfo(f"{key:09}.{kind}")
                member.size = len(content)
                shard.addfile(member, io.BytesIO(content))
            offsets.append(shard.offset)
    Path(f"{path}.idx").write_bytes(np.array(offsets, "<u8").tobytes())


def _describe(meta: Path, parts: dict[str, list[str]], counts: dict[str, int]) -> None:
    meta.mkdir()
    (meta / "dataset.yaml").write_text(yaml.safe_dump(_DESCRIPTION))
    (meta / "split.yaml").write_text(yaml.safe_dump({"split_parts": parts, "exclude": []}))
    (meta / ".info.yaml").write_text(yaml.safe_dump({"shard_counts": counts}))  # Energon 6 and 7
