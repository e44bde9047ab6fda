"""CSV and TSV as spreadsheets save them: any separator, and perhaps a title above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from plait.data.readers.text import open_text
from plait.data.records import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, ContentError, Record
from plait.data.rows import KNOWN_COLUMNS, column_name

_SEPARATORS = ",\t;|"
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's first line
_SAMPLE_ROWS = 50


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: int  # rows above the header
    evidence: tuple[int, int, int]  # the best guess has the most


def read_table(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        head = file.read(1 << 18)
    hint = _HINT.match(head)
    guesses = [_guess(head, separator) for separator in (hint[1] if hint else _SEPARATORS)]
    layout = max(guesses, key=lambda guess: guess.evidence)

    name = str(path)
    rows = islice(_split_rows(path, layout.separator), layout.header, None)
    line, header = next(rows, (1, []))
    if isinstance(header, BadRow):
        raise ContentError(f"{name}:{line}: {header}.")
    names = [column_name(cell) for cell in header]
    for column, count in Counter(filter(None, names)).items():
        if count > 1:
            raise ContentError(f"{name}:{line}: two columns are named {column!r}. Rename one.")
    for line, cells in rows:
        if isinstance(cells, BadRow):
            yield Record(name, line, cells, 1)
        elif any(map(str.strip, cells)) and cells != header:  # joined files repeat the header
            yield Record(name, line, _row_of(names, cells, layout.separator), sum(map(len, cells)))


def _guess(head: str, separator: str) -> _Layout:
    """The header is the row with the most known names, or else the first of the usual width."""
    rows = list(islice(csv.reader(io.StringIO(head), delimiter=separator), _SAMPLE_ROWS))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        return _Layout(separator, len(rows), (0, 0, 0))
    widths = Counter(len(row) for row, count in zip(rows, filled, strict=True) if count)
    width, regular = max(widths.items(), key=lambda item: (item[1], item[0]))
    known = [len(KNOWN_COLUMNS.intersection(map(column_name, row))) for row in rows]
    # A title has one cell and no known name, so no row below a wider one can be the header.
    first_wide = next((index for index, count in enumerate(filled) if count > 1), len(rows))
    titled = [index for index, row in enumerate(rows) if known[index] and len(row) >= width]
    if titled and (max(known) > 1 or titled[0] <= first_wide):
        header = max(titled, key=known.__getitem__)
    elif width > 1 and first_wide < len(rows):
        header = first_wide
    else:
        header = next(index for index, count in enumerate(filled) if count)
    return _Layout(separator, header, (known[header], regular if width > 1 else 0, width))


def _split_rows(path: Path, separator: str) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each row's cells, with the line that it starts on."""
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        while True:
            line = reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                too_long = "field limit" in str(error)
                cause = TOO_LONG if too_long else _BAD_QUOTES
                if too_long or reader.line_num > line:  # skipping would lose the rows it swallowed
                    raise ContentError(f"{path}:{line}: {cause}.") from None
                yield line, BadRow(cause)
            else:
                if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
                    raise ContentError(f"{path}:{line}: {TOO_LONG}.")
                yield line, cells


_BAD_QUOTES = (
    "a cell's opening quote is not closed at the cell's end. Put quotes around the whole cell, "
    "and double those inside it"
)


def _row_of(names: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if len(cells) < named or any(map(str.strip, cells[named:])):
        return BadRow(
            f"the row has {len(cells)} cells and the header has {named}. "
            f"A cell that holds {separator!r} or a line break needs quotes around it"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
