"""Normalisation layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from plait.kernels.pointwise import rms_norm
from plait.parallel.sharding import Init, ParameterSpec, declare


def _one_shape(normalized_shape: int | Sequence[int] | None, hidden_size: int | None) -> Any:
    if (normalized_shape is None) == (hidden_size is None):
        raise TypeError("give one of normalized_shape and hidden_size")
    return hidden_size if normalized_shape is None else normalized_shape


class LayerNorm(nn.LayerNorm):
    """torch's LayerNorm, which also takes `hidden_size`, and records no graph in eval mode."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        *arguments: Any,
        hidden_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(_one_shape(normalized_shape, hidden_size), *arguments, **options)

    def forward(self, input: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            return super().forward(input)


class RMSNorm(nn.RMSNorm):
    """torch's RMSNorm, which also takes `hidden_size`, and records no graph in eval mode."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        *arguments: Any,
        hidden_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(_one_shape(normalized_shape, hidden_size), *arguments, **options)

    def forward(self, x: Tensor) -> Tensor:
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            if self.weight is None or self.eps is None or self.weight.ndim > 1:
                return super().forward(x)
            return rms_norm(x, self.weight, self.eps)


class _ZeroCentredRMSNorm(RMSNorm):
    """Scales by 1 + weight, in fp32: a narrower sum would round the weight away."""

    def forward(self, x: Tensor) -> Tensor:
        assert self.eps is not None
        return rms_norm(x.float(), 1 + self.weight.float(), self.eps).to(x.dtype)


_KINDS = {"rms": RMSNorm, "zero-centred rms": _ZeroCentredRMSNorm, "layer": LayerNorm}


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "zero-centred rms", "layer"]
    eps: float

    def build(self, size: int, *, partial_gradient: bool) -> nn.Module:
        norm = _KINDS[self.kind](size, self.eps, device="meta")
        init = Init(constant=0 if self.kind == "zero-centred rms" else 1)
        declare(norm, "weight", ParameterSpec((size,), init, partial_gradient))
        if self.kind == "layer":
            declare(norm, "bias", ParameterSpec((size,), Init(), partial_gradient))
        return norm
