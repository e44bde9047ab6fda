"""JSON Lines, arrays and indented objects, told apart by content rather than by name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from plait.data.readers.text import open_text
from plait.data.records import (
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    ContentError,
    Record,
    describe_json_error,
)

_READ = 1 << 20
_DECODER = json.JSONDecoder(strict=False)  # only finds where a row ends
_PADDING = " \t\n\ufeff\x1a"  # files that were joined with `cat` have marks in the middle
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*(?=\[\s*\{)')
# An object that goes on in the next line, which starts with a key.
_INDENTED = re.compile(r'\{(?:[^\n]*[,\[{])?[ \t]*\n\s*(?:"|(?<=[ \t])\{)')


def read_json(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        head = file.read(_READ).lstrip(_PADDING)
    with open_text(path) as file:
        if head.startswith("[") or _WRAPPER.match(head) or _INDENTED.match(head):
            yield from _Scanner(file, str(path)).records()
        else:
            yield from _read_lines(file, str(path))


def _read_lines(file: TextIO, name: str) -> Iterator[Record]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            # A full size closes the chunk, so a strict run stops before reading the rest.
            yield Record(name, number, BadRow(TOO_LONG), len(line))
            while line and not line.endswith("\n"):
                line = file.readline(_READ)
        elif row := line.strip(_PADDING).removesuffix(","):
            yield Record(name, number, row, len(line))


class _Scanner:
    """Walks JSON values without holding the file. After a fault, no next row can be found."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        while start := self._peek():
            if wrapper := _WRAPPER.match(self._text, self._position):
                self._advance(wrapper.end())
                yield from self._array()
                self._expect("}", "the object must hold nothing but its list of rows")
            elif start == "[":
                yield from self._array()
            else:
                yield self._record()

    def _array(self) -> Iterator[Record]:
        self._advance(self._position + 1)
        while self._peek() not in ("]", ""):
            yield self._record()
            if self._peek() not in ("]", ""):
                self._expect(",", "not valid JSON: a comma is missing between two rows")
        self._expect("]", "the file ends before its closing ]. It may have been cut short")

    def _record(self) -> Record:
        line, end = self._line, self._end_of_value()
        text = self._text[self._position : end]
        self._advance(end)
        value: Any = text if len(text) <= MAX_ROW_CHARACTERS else BadRow(TOO_LONG)
        return Record(self._name, line, value, len(text))

    def _end_of_value(self) -> int:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._position)[1]
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if at_end and len(self._text) - self._position > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (at_end and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(f"not valid JSON: {describe_json_error(error)}") from None
            except ValueError:
                raise self._error("the row holds a number with too many digits") from None

    def _peek(self) -> str:
        """The next character that is not padding, or nothing at the end of the file."""
        while not (found := _NOT_PADDING.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _expect(self, character: str, cause: str) -> None:
        if self._peek() != character:
            raise self._error(cause)
        self._advance(self._position + 1)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        if more := self._file.read(_READ):
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> ContentError:
        return ContentError(f"{self._name}:{self._line}: {cause}.")
