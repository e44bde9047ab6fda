"""Tensor and JSON files: reading parts of them, and writing them in bounded memory."""

import json
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from plait.errors import UserError
from plait.parallel.sharding import Box


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # finds the encoding itself
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: not a UTF-8 text file.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected a JSON object.")
    return content


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
    """A tensor that is made only when its file is written."""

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


def write_tensors(path: Path, tensors: Sequence[PendingTensor], **metadata: str) -> None:
    made = {
        # Copied, because safetensors refuses tensors that share memory, as tied ones do.
        tensor.name: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.make())
        for tensor in tensors
    }
    save_file(made, path, metadata={"format": "pt"} | metadata)
    # safetensors makes the file private, whatever the umask.
    path.chmod(path.parent.stat().st_mode & 0o666)
