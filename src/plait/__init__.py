"""Plait trains Hugging Face models with Megatron's parallelisms.

The names in `__all__` are the public Python interface. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.config import Config
    from plait.errors import UserError
    from plait.train.trainer import Trainer

__all__ = ["Config", "Trainer", "UserError"]

# Imported on first use, so that `plait --help` never waits for torch.
_HOMES = {"Config": "plait.config", "Trainer": "plait.train.trainer", "UserError": "plait.errors"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plait' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
