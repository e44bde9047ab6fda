"""CSV and TSV as spreadsheets save them: any separator, and perhaps a title above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from plait.data.readers.text import open_text
from plait.data.records import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, ContentError, Record
from plait.data.rows import KNOWN_COLUMNS, column_name

_SEPARATORS = ",\t;|"
_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's first line
_SAMPLE_ROWS = 50
_TITLE_ROWS = 6  # in a table of one column, where a title looks like any row
_BAD_QUOTES = (
    "a cell's opening quote is not closed at the cell's end. Put quotes around the whole cell, "
    "and double those inside it"
)


@dataclass(frozen=True)
class _Layout:
    separator: str
    header: int  # rows above the header
    spaced: bool  # a space follows each separator, and is not part of the cell
    evidence: tuple[int, bool, int]  # the best guess has the most


def read_table(path: Path) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path) as file:
        head = file.read(1 << 18)
    hint = _HINT.match(head)
    guesses = [_guess(head, separator) for separator in (hint[1] if hint else _SEPARATORS)]
    layout = max(guesses, key=lambda guess: guess.evidence)

    name = str(path)
    rows = islice(_split_rows(path, layout), layout.header, None)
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
    rows = list(islice(csv.reader(io.StringIO(head), delimiter=separator), _SAMPLE_ROWS))
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(filled):
        return _Layout(separator, 0, False, (0, False, 0))
    known = [sum(column_name(cell).strip('"') in KNOWN_COLUMNS for cell in row) for row in rows]
    header = _find_header(filled, known)
    names = rows[header]
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    regular = sum(len(row) == len(names) for row in rows[header:])
    return _Layout(separator, header, spaced, (known[header], len(names) > 1, regular))


def _find_header(filled: list[int], known: list[int]) -> int:
    """The header's row, given each row's number of filled cells and of known column names."""
    counts = Counter(filter(None, filled))
    usual = max(counts, key=lambda count: (counts[count], count))
    wide = min(usual, 2)  # a title fills one cell
    candidates = [row for row, count in enumerate(filled) if count >= wide]
    # No title is as full as the data, so a later row is data even if its words are known ones.
    first_full = filled.index(usual) if usual > 1 else candidates[:_TITLE_ROWS][-1]
    named = (row for row in candidates if known[row] and row <= first_full)
    nearly_full = (
        row for row in candidates if filled[row] >= usual - 1
    )  # pandas' index has no name
    return next(chain(named, nearly_full))


def _split_rows(path: Path, layout: _Layout) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Each row's cells, with the line that it starts on."""
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        reader = csv.reader(
            lines, delimiter=layout.separator, strict=True, skipinitialspace=layout.spaced
        )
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


def _row_of(names: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRow:
    named = max((index + 1 for index, name in enumerate(names) if name), default=0)
    if len(cells) < named or any(map(str.strip, cells[named:])):
        return BadRow(
            f"the header has {named} cells and this row has {len(cells)}. "
            f"A cell that holds {separator!r} or a line break needs quotes around it"
        )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
