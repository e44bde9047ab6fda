"""Parquet and Arrow files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from plait.data.records import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Record

_BATCH_ROWS = 256


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from _records(file.iter_batches(_BATCH_ROWS, use_threads=False), path)


def read_arrow(path: Path) -> Iterator[Record]:
    """Either of Arrow's layouts: the file format, or the stream that `datasets` saves."""
    with pa.OSFile(str(path)) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(file)
            yield from _records(map(reader.get_batch, range(reader.num_record_batches)), path)
        else:
            yield from _records(pa.ipc.open_stream(file), path)


def _records(batches: Iterable[pa.RecordBatch], path: Path) -> Iterator[Record]:
    name, number = str(path), 0
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number += 1
                yield record_of(name, number, row)


def record_of(name: str, number: int, row: object) -> Record:
    size = _size_of(row)
    return Record(name, number, row if size <= MAX_ROW_CHARACTERS else BadRow(TOO_LONG), size)


def _size_of(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list) and value:
        return 4 * len(value) if isinstance(value[0], int) else sum(map(_size_of, value))
    return 1
