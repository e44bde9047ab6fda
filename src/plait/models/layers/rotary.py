"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from plait.batch import Microbatch
from plait.parallel.transfer import to_device

TINY_HEAD_DIM = 8


@dataclass(frozen=True)
class RotarySpec:
    # A document's length to its frequencies [head_dim / 2] and a factor on cos and sin.
    frequencies: Callable[[int], tuple[Tensor, float]]
    # Documents up to this long share their frequencies. None: all do.
    fixed_up_to: int | None = None
    # mRoPE: how many frequencies turn with a token's time, row and column, which take turns.
    sections: tuple[int, ...] | None = None

    def shrunk(self) -> "RotarySpec":
        def fewer(length: int) -> tuple[Tensor, float]:
            frequencies, factor = self.frequencies(length)
            kept = torch.linspace(0, len(frequencies) - 1, TINY_HEAD_DIM // 2).long()
            return frequencies[kept], factor

        return replace(self, frequencies=fewer)


class Rotary:
    def __init__(self, spec: RotarySpec) -> None:
        self._spec, self._frequencies = spec, lru_cache(4096)(spec.frequencies)
        self._fixed, self._factor = spec.frequencies(1)
        rounds, axes = torch.arange(len(self._fixed)) // 3, torch.arange(len(self._fixed)) % 3
        self._axes = axes * (rounds < torch.tensor(spec.sections or (0, 0, 0))[axes])

    def __call__(self, batch: Microbatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, 1, head_dim / 2]."""
        device, limit = batch.positions.device, self._spec.fixed_up_to
        if self._fixed.device != device:
            self._fixed = to_device(self._fixed, device, torch.float32)
            self._axes = to_device(self._axes, device)
        frequencies = self._fixed
        if limit is not None and max(batch.lengths) > limit:
            # By document, or the result would depend on what shares the micro-batch.
            table = torch.stack([self._frequencies(length)[0] for length in batch.lengths])
            frequencies = to_device(table, device, torch.float32)[batch.documents]
        positions = batch.positions[:, None]
        if self._spec.sections is not None and batch.coordinates is not None:
            positions = batch.coordinates[:, self._axes]
        angles = (positions.float() * frequencies)[:, None]
        return (angles.cos() * self._factor).to(dtype), (angles.sin() * self._factor).to(dtype)
