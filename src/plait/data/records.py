"""What a reader hands on: a row as it was stored, and where it was."""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from plait.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(Exception):
    """Why a row cannot be used. Whoever knows the row's place adds it."""


class ContentError(UserError):
    """A fault in a file's content, so the same file fails in the same way again."""


TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests lists and objects deeper than the limit of {MAX_NESTING} levels"
NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8"


@dataclass(frozen=True)
class Passage:
    """Part of a text file, which is one document however large it is."""

    text: str
    first: bool = True
    last: bool = True


class Record(NamedTuple):
    file: str
    line: int  # the row's number, in a file that has no lines
    value: Any  # the row; or its JSON, which is parsed late so that skipping is cheap; or a BadRow
    size: int  # roughly, in characters

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


def is_valid_text(text: str) -> bool:
    """False for bytes that did not decode, and for half of an escaped surrogate pair."""
    return text.isascii() or not _SURROGATE.search(text)


class Fractional(float):
    """A JSON number that keeps its spelling, so that as text 1.50 does not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise BadRow(f"the key {key!r} comes twice, with different values. Remove one")
    return found


# Not strict: a raw tab or newline inside a string can mean one thing only.
_DECODER = json.JSONDecoder(strict=False, parse_float=Fractional, object_pairs_hook=_object_of)


def parse_json(text: str, what: str = "the row") -> Any:
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} is not valid JSON: {describe_json_error(error)}") from None
    except ValueError:
        raise BadRow(f"{what} holds a number with too many digits") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def describe_json_error(error: json.JSONDecodeError) -> str:
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    near = error.doc[error.pos : error.pos + 20].split("\n")[0]
    return f"{cause[0].lower()}{cause[1:]} at {repr(near) if near else 'the end of the line'}"


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise BadRow(TOO_DEEP)
