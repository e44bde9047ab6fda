"""Tensor and JSON files: reading parts of them, and writing them in bounded memory."""

import json
import math
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from plait.drafts import draft_path, writing
from plait.errors import UserError
from plait.parallel.sharding import Box


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))  # finds the encoding itself
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not a UTF-8 text file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected a JSON object.")
    return content


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    path.write_bytes(json_bytes(content))


def replace_file(path: Path, content: bytes) -> None:
    """Whatever happens, the file holds the old content or the new."""
    draft = draft_path(path)
    with writing(path):
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def open_safetensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or incomplete: {error}.") from None


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read(self, box: Box | None = None) -> Tensor:
        """The file is mapped for this read alone, so that what was read does not stay resident."""
        if self.path.suffix != ".safetensors":
            return _load_pickled(self.path)[self.name][box or ...]
        with open_safetensors(self.path) as file:
            return file.get_slice(self.name)[box] if box else file.get_tensor(self.name)


_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    if path.suffix != ".safetensors":
        tensors = _load_pickled(path).items()
        return {name: StoredTensor(path, name, tuple(t.shape), t.dtype) for name, t in tensors}
    stored = {}
    with open_safetensors(path) as file:
        for name in file.keys():  # noqa: SIM118 (not a dict)
            header = file.get_slice(name)
            dtype = _DTYPES.get(header.get_dtype()) or file.get_tensor(name).dtype
            stored[name] = StoredTensor(path, name, tuple(header.get_shape()), dtype)
    return stored


@lru_cache(maxsize=1)
def _load_pickled(path: Path) -> dict[str, Tensor]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except (OSError, RuntimeError, pickle.UnpicklingError):
        raise UserError(f"{path} is missing, damaged, or holds more than tensors.") from None


@dataclass(frozen=True)
class PendingTensor:
    """A tensor that is made only when it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def in_files(tensors: Iterable[PendingTensor], max_bytes: int) -> Iterator[list[PendingTensor]]:
    """Consecutive tensors for each file. One that is too large gets a file to itself."""
    file: list[PendingTensor] = []
    size = 0
    for tensor in tensors:
        if file and size + tensor.bytes > max_bytes:
            yield file
            file, size = [], 0
        file.append(tensor)
        size += tensor.bytes
    if file:
        yield file


@dataclass(frozen=True)
class Checksum:
    bytes: int
    crc32: int


Checksums = dict[Path, Checksum]


def write_tensors(path: Path, tensors: Sequence[PendingTensor], **metadata: str) -> Checksum:
    """A safetensors file, a tensor at a time. The library's writer needs them all in memory."""
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)  # keeps each aligned
    header = _header(tensors, {"format": "pt"} | metadata)
    with path.open("wb") as file:
        file.write(header)
        crc = zlib.crc32(header)
        for tensor in tensors:
            content = _content(tensor)
            file.write(content)
            crc = zlib.crc32(content, crc)
            del content  # before the next is made
        file.flush()
        os.fsync(file.fileno())  # here, since another machine cannot flush this one's cache
        return Checksum(file.tell(), crc)


def _header(tensors: Sequence[PendingTensor], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.bytes
        entry = {"dtype": _code(tensor.dtype), "shape": tensor.shape, "data_offsets": (start, end)}
        entries[tensor.name] = entry
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _code(dtype: torch.dtype) -> str:
    """safetensors' name for it, from the header of an empty file."""
    return str(json.loads(save({"any": torch.empty(0, dtype=dtype)})[8:])["any"]["dtype"])


def _content(tensor: PendingTensor) -> memoryview:
    made = tensor.make()
    if made.shape != tensor.shape:
        raise RuntimeError(f"{tensor.name} has the shape {made.shape}, and not {tensor.shape}")
    made = made.to("cpu", tensor.dtype).contiguous()
    return made.as_strided([made.numel()], [1]).view(torch.uint8).numpy().data
