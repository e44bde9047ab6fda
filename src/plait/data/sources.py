"""Turns what follows --dataset into files, or into a data set on the hub."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from plait.data.readers import READERS, container_of, read_file
from plait.data.readers.columnar import read_batches
from plait.data.readers.shards import Description, meta_files
from plait.data.readers.text import read_text
from plait.data.records import Record
from plait.errors import UserError, did_you_mean

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")
# What `datasets` and the hub keep beside the rows.
_NOT_DATA = re.compile(
    r"(readme|license)(\..*)?|(dataset_(infos?|dict)|state)\.json|cache-.*\.arrow|.*\.tar\.idx"
)
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_HASHED_BYTES = 1 << 24
_CONTAINERS = f"{' '.join(READERS)} (also as .gz or .zst), and Megatron's .bin with .idx"


@dataclass(frozen=True)
class Source:
    """One data set."""

    spec: str  # as the user gave it, less #N
    name: str
    files: tuple[Path, ...] = ()
    rows: int | None = None  # the N of #N
    skipped: tuple[Path, ...] = ()  # files of unknown kinds in its folder or glob
    hub_stream: Any = None  # in place of files, for a hub data set that is not downloaded

    @property
    def is_indexed(self) -> bool:
        return any(path.suffix == ".idx" for path in self.files)

    @property
    def is_plain_text(self) -> bool:
        return {READERS.get(container_of(path)) for path in self.files} == {read_text}

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def records(self) -> Iterator[Record]:
        for path in self.files:
            yield from read_file(path)
        if self.hub_stream is not None:
            yield from self._hub_records()

    def _hub_records(self) -> Iterator[Record]:
        try:
            yield from read_batches(self.hub_stream.with_format("arrow").iter(256), self.spec)
        except Exception as error:  # `datasets` has no common base class for its failures
            raise UserError(f"{self.spec}: streaming from the hub failed: {error}") from None

    def content_digest(self) -> str:
        """Of each file's size, start and end, so that it is quick on any file."""
        digest = hashlib.sha256(b"" if self.files else self.spec.encode())
        share = max(_HASHED_BYTES // max(len(self.files), 1), 1 << 12)
        for path in self._all_files():
            size = path.stat().st_size
            with path.open("rb") as file:
                digest.update(b"%d:%s" % (size, file.read(share)))
                file.seek(max(size - share, file.tell()))
                digest.update(file.read())
        return digest.hexdigest()

    def version(self) -> list[object]:
        """Changes whenever a file does."""
        stamps = [(str(path.resolve()), path.stat().st_mtime_ns) for path in self._all_files()]
        return [self.spec, stamps, self.content_digest()]

    def _all_files(self) -> list[Path]:
        tokens = [path.with_suffix(".bin") for path in self.files if path.suffix == ".idx"]
        is_sharded = self.files and container_of(self.files[0]) == ".tar"
        return [*self.files, *tokens, *(meta_files(self.files[0]) if is_sharded else ())]


def find_sources(specs: Sequence[str], flag: str, *, streaming: bool = False) -> list[Source]:
    sources: list[Source] = []
    for spec in specs:
        source = _find_source(spec, flag, streaming)
        name, copies = source.name, 1
        while any(name == other.name for other in sources):
            copies += 1
            name = f"{source.name}_{copies}"
        sources.append(replace(source, name=name))
    return sources


def _find_source(spec: str, flag: str, streaming: bool) -> Source:
    rows = None
    if not Path(spec).exists() and (sampled := re.fullmatch(r"(.+)#([^#/]*)", spec)):
        if not sampled[2].isdecimal() or not int(sampled[2]):
            raise UserError(f"{flag} {spec}: # must be followed by a number of rows, 1 or more.")
        spec, rows = sampled[1], int(sampled[2])
    if not spec.strip():
        raise UserError(f"{flag} is empty: give a file, a folder, a glob or a hub name.")
    path = Path(spec).expanduser()
    found = _described_shards(path, flag, spec) or _local_files(path, f"{flag} {spec}")
    if found is not None:
        files, skipped = _sort_out(found, f"{flag} {spec}")
        return Source(spec, _name_of(path), files, rows, skipped)

    hub = _HUB_NAME.fullmatch(spec)
    looks_local = container_of(path) in (*READERS, ".bin", ".idx") or path.parent.is_dir()
    if hub and not looks_local:
        return replace(_hub_source(hub, flag, streaming), rows=rows)
    beside = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise UserError(f"{flag} {spec}: no such file or folder.{did_you_mean(str(path), beside)}")


def _usual_splits(flag: str) -> tuple[str, ...]:
    return ("train",) if flag == "--dataset" else _HELD_OUT_SPLITS


def _described_shards(path: Path, flag: str, spec: str) -> list[Path] | None:
    """An Energon folder says which of its shards are for training, and which are held out."""
    shards = Description.of(path).shards(_usual_splits(flag)) if path.is_dir() else None
    if shards == []:
        wanted = "training" if flag == "--dataset" else "validation"
        raise UserError(f"{flag} {spec}: its split.yaml lists no {wanted} shard. Name the shards.")
    return shards


def _local_files(path: Path, given: str) -> list[Path] | None:
    if path.is_dir():
        files = list(filter(_may_be_data, _walk(path)))
        _refuse_mixed_splits(path, files, given)
        return files
    if path.is_file():
        return [path.with_suffix(".idx") if path.suffix == ".bin" else path]
    if path.exists():
        raise UserError(f"{given}: a pipe or device can be read only once. Save it to a file.")
    if (index := Path(f"{path}.idx")).is_file():  # Megatron names a pair by its prefix
        return [index]
    matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    inside = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    return list(filter(_may_be_data, inside)) if inside else None


def _walk(folder: Path) -> Iterator[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith((".", "__"))]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None
    for path in paths:
        yield from _walk(path) if path.is_dir() else [path]


def _may_be_data(path: Path) -> bool:
    has_index = path.suffix == ".bin" and path.with_suffix(".idx").exists()
    return not has_index and not _NOT_DATA.fullmatch(path.name.lower())


def _refuse_mixed_splits(folder: Path, files: list[Path], given: str) -> None:
    """Reading such a folder whole would train on its test set."""
    words = {file: re.findall("[a-z]+", str(file.relative_to(folder)).lower()) for file in files}
    training = [file for file in sorted(files) if "train" in words[file]]
    others = [file for file in sorted(files) if "train" not in words[file]]
    held_out = [file for file in others if set(words[file]) & set(_HELD_OUT_SPLITS)]
    if training and held_out:
        raise UserError(
            f"{given} holds several splits, such as {training[0]} and {held_out[0]}. "
            "Name one split's file or folder, or give a glob."
        )


def _sort_out(paths: list[Path], given: str) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """The files to read, in order of their names, and those of unknown kinds."""
    files = sorted(path for path in paths if container_of(path) in (*READERS, ".idx"))
    if not files:
        raise UserError(f"{given}: no file of a known kind. Plait reads {_CONTAINERS}.")
    indexes = [file for file in files if file.suffix == ".idx"]
    if indexes and len(files) > 1:
        raise UserError(f"{given}: name each .bin/.idx pair on its own, such as {indexes[0]}.")
    for file in (*files, *(index.with_suffix(".bin") for index in indexes)):
        if not os.access(file, os.R_OK):
            cause = "permission denied" if file.exists() else "no such file"
            raise UserError(f"{given}: cannot read {file}: {cause}.")
    return tuple(files), tuple(sorted(set(paths) - set(files)))


def _name_of(path: Path) -> str:
    while set(path.name) & set("*?[") and not path.exists():
        path = path.parent
    name = path.absolute().name
    if not path.is_dir():
        name = re.sub(r"\.[A-Za-z]+(\.(gz|zstd?))?$", "", name)
    return re.sub(r"[^\w-]+", "_", name).strip("_")[:40] or "data"


def _hub_source(hub: re.Match[str], flag: str, streaming: bool) -> Source:
    spec, (repository, subset, split) = hub[0], hub.groups()
    missing = f"{flag} {spec}: no such file or folder, and"
    try:
        import datasets
    except ImportError:
        raise UserError(
            f"{missing} hub data sets need an extra: pip install 'plait[datasets]'."
        ) from None
    try:
        splits = datasets.load_dataset(repository, subset or None, streaming=streaming)
    except Exception as error:
        raise UserError(f"{missing} loading it from the hub failed: {error}") from None
    usual = _usual_splits(flag)
    if not (
        split := next((name for name in ([split] if split else usual) if name in splits), None)
    ):
        raise UserError(
            f"{flag} {spec}: its splits are {', '.join(splits)}. "
            f"Name one, as in {repository}:{subset or ''}:{next(iter(splits))}."
        )
    rows, name = splits[split], re.sub(r"[^\w-]+", "_", spec.split("/")[1])[:40]
    if streaming:
        return Source(spec, name, hub_stream=rows)
    return Source(spec, name, tuple(Path(file["filename"]) for file in rows.cache_files))
