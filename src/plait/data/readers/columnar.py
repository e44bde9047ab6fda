"""Parquet and Arrow files."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from plait.data.records import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Record, parse_json

_BATCH_ROWS = 256

_Restore = Callable[[Any], Any]


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from read_batches(file.iter_batches(_BATCH_ROWS, use_threads=False), str(path))


def read_arrow(path: Path) -> Iterator[Record]:
    """Either of Arrow's layouts: the file format, or the stream that `datasets` saves."""
    with pa.OSFile(str(path)) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        yield from read_batches(batches, str(path))


def read_batches(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[Record]:
    number = 0
    for batch in batches:
        restore = _restorer(pa.struct(batch.schema))
        for start in range(0, len(batch), _BATCH_ROWS):
            for row in batch.slice(start, _BATCH_ROWS).to_pylist():
                number, size = number + 1, _size_of(row)
                try:
                    value = restore(row) if size <= MAX_ROW_CHARACTERS else BadRow(TOO_LONG)
                except BadRow as error:
                    value = error
                yield Record(name, number, value, size)


def _as_it_is(value: Any) -> Any:
    return value


def _restorer(kind: pa.DataType) -> _Restore:
    """Undoes what fitting objects into one type did to them.

    A struct has every key that any row has, so one tool's schema would gain the others' parameters
    as nulls. And `datasets` stores values of mixed types as JSON.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: parse_json(text, "a JSON column")
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda row: {key: fields[key](item) for key, item in row.items() if item is not None}
    if pa.types.is_map(kind):
        return dict
    if hasattr(kind, "value_field") and (each := _restorer(kind.value_type)) is not _as_it_is:
        return lambda items: [item if item is None else each(item) for item in items]
    return _as_it_is


def _size_of(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(_size_of, value.values()))
    if isinstance(value, list) and value:
        return 4 * len(value) if isinstance(value[0], int) else sum(map(_size_of, value))
    return 1
