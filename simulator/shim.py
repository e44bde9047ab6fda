"""Builds `shim.cpp` for the installed torch, once."""

import ctypes
import hashlib
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("shim.cpp")


@contextmanager
def cuda_accepted() -> Iterator[None]:
    _library().toggle()
    try:
        yield
    finally:
        _library().toggle()


@cache
def _library() -> ctypes.CDLL:
    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = _SOURCE.with_name("__pycache__") / f"shim-{version}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        # Several test processes may build it at once.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft, home = Path(folder, path.name), Path(torch.__path__[0])
            compiler = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home / 'include'}"]
            libraries = [f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, _SOURCE, "-o", draft, *libraries], check=True)
            draft.replace(path)
    return ctypes.CDLL(str(path))
