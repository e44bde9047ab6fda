"""One reader for each container. All of them yield records in file order, in bounded memory."""

import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa

from plait.data.readers.columnar import read_arrow, read_parquet
from plait.data.readers.delimited import read_table
from plait.data.readers.json_rows import read_json
from plait.data.readers.shards import read_shard
from plait.data.readers.text import read_text
from plait.data.records import Record
from plait.errors import UserError

READERS: dict[str, Callable[[Path], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    ".feather": read_arrow,
    ".tar": read_shard,
    ".txt": read_text,
    ".text": read_text,
    ".md": read_text,
}
_COMPRESSED = (".gz", ".zst", ".zstd")


def container_of(path: Path) -> str:
    """The file's extension, past that of its compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def read_file(path: Path) -> Iterator[Record]:
    try:
        yield from READERS[container_of(path)](path)
    except (OSError, UnicodeError, tarfile.TarError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise UserError(
            f"{path}: cannot read the file: {cause}. Check that it is whole and that its "
            "extension is right."
        ) from None
