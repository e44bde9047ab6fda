"""Rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.batch import Microbatch

TINY_HEAD_DIM = 8


@dataclass(frozen=True)
class RotarySpec:
    # A document's length to its frequencies [head_dim / 2] and a factor on cos and sin.
    frequencies: Callable[[int], tuple[Tensor, float]]
    # Documents up to this long share their frequencies. None: all do.
    fixed_up_to: int | None = None

    def shrunk(self) -> "RotarySpec":
        def fewer(length: int) -> tuple[Tensor, float]:
            frequencies, factor = self.frequencies(length)
            kept = torch.linspace(0, len(frequencies) - 1, TINY_HEAD_DIM // 2).long()
            return frequencies[kept], factor

        return RotarySpec(fewer, self.fixed_up_to)


class Rotary:
    def __init__(self, spec: RotarySpec) -> None:
        self._spec = spec
        self._fixed, self._factor = spec.frequencies(1)

    def __call__(self, batch: Microbatch, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """cos and sin, [tokens, 1, head_dim / 2]."""
        device, limit = batch.positions.device, self._spec.fixed_up_to
        frequencies = self._fixed = self._fixed.to(device)
        if limit is not None and max(batch.lengths) > limit:
            # By document, or the result would depend on what shares the micro-batch.
            table = torch.stack([self._spec.frequencies(length)[0] for length in batch.lengths])
            frequencies = table.to(device)[batch.documents]
        angles = (batch.positions[:, None].float() * frequencies)[:, None]
        return (angles.cos() * self._factor).to(dtype), (angles.sin() * self._factor).to(dtype)
