"""Opens text in any common encoding and compression, and reads plain text files."""

import codecs
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from plait.data.records import NOT_UTF8, ContentError, Passage, Record, is_valid_text

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_PASSAGE_CHARACTERS = 1 << 15
# Tokenizers split between a letter and the space or line end after it, so a cut there is unseen.
_LAST_WORD_END = re.compile(r".*[^\W\d_](?= [^\W\d_]|\n)", re.DOTALL)


def open_text(path: Path) -> TextIO:
    """Lines end in \\n. Bytes that are not UTF-8 become surrogates, to be reported by line."""
    with path.open("rb") as file:
        magic = file.read(4)
    compression = next((name for key, name in _COMPRESSIONS.items() if magic.startswith(key)), None)
    stream = io.BufferedReader(pa.input_stream(path, compression=compression), 1 << 16)
    head = stream.peek(1024)[:1024]
    if head.startswith(b"version https://git-lfs"):
        stream.close()
        raise ContentError(f"{path}:1: this is a Git LFS pointer. Run `git lfs pull` for the data.")
    return io.TextIOWrapper(stream, encoding=_encoding_of(head), errors="surrogateescape")


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8:  # UTF-16 without a mark: ASCII has a zero in each pair
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_text(path: Path) -> Iterator[Record]:
    """The file as one document, in passages that can be tokenised side by side."""
    with open_text(path) as file:
        text, line, first = file.read(_PASSAGE_CHARACTERS), 1, True
        while text:
            more = file.read(_PASSAGE_CHARACTERS)
            word_end = _LAST_WORD_END.match(text) if more else None
            cut = word_end.end() if word_end else len(text)
            text, rest = text[:cut], text[cut:]
            _check_passage(text, path, line)
            yield Record(str(path), line, Passage(text, first, last=not more), len(text))
            text, line, first = rest + more, line + text.count("\n"), False


def _check_passage(text: str, path: Path, first_line: int) -> None:
    if is_valid_text(text) and "\0" not in text:
        return
    for number, line in enumerate(text.split("\n"), first_line):
        if not is_valid_text(line):
            raise ContentError(f"{path}:{number}: {NOT_UTF8}.")
        if "\0" in line:
            raise ContentError(f"{path}:{number}: a zero byte, so this is not a text file.")
