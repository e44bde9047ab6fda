"""A model's structure, free of any family's names and of the layout."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from torch import nn

from plait.models.layers.context import BuildContext
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import RotarySpec
from plait.parallel.layout import Layout


class SublayerSpec(Protocol):
    """A kind of mixer or MLP. Its module maps (entered input, stream) to a residual update."""

    def build(self, context: BuildContext, layer: int) -> nn.Module: ...

    def flops(self, hidden_size: int, length: int) -> float:
        """Of one document's forward pass."""

    def objection_to_tp(self, tp: int) -> str | None: ...

    def shrunk(self) -> "SublayerSpec":
        """A tiny layer that allows the same layouts."""


@dataclass(frozen=True)
class LayerSpec:
    mixer: SublayerSpec
    mlp: SublayerSpec

    def flops(self, hidden_size: int, length: int) -> float:
        return self.mixer.flops(hidden_size, length) + self.mlp.flops(hidden_size, length)


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    rotary: RotarySpec | None  # None: positions are learned, and `max_positions` is a hard limit
    tied: bool
    init_std: float
    output_init_std: float
    padding_id: int | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @cached_property
    def _layer_counts(self) -> Counter[LayerSpec]:
        return Counter(self.layers)

    def head_flops(self, length: int) -> float:
        return 2 * length * self.hidden_size * self.vocab_size

    def flops(self, length: int) -> float:
        """Of one document's forward pass, were every token supervised."""
        layers = self._layer_counts.items()
        return self.head_flops(length) + sum(
            count * layer.flops(self.hidden_size, length) for layer, count in layers
        )

    def objection_to(self, layout: Layout) -> str | None:
        for layer in self._layer_counts:
            for sublayer in (layer.mixer, layer.mlp):
                if reason := sublayer.objection_to_tp(layout.tp):
                    return reason
        if layout.tp > self.vocab_size:
            return f"TP{layout.tp} is more than the vocabulary's {self.vocab_size} tokens."
        if layout.stages > len(self.layers):
            return f"The model's {len(self.layers)} layers cannot fill {layout.stages} stages."
        return None

    def shrunk(self) -> "ModelSpec":
        """A tiny model with the same layers, heads and vocabulary."""
        hidden_size = 32
        return replace(
            self,
            hidden_size=hidden_size,
            layers=tuple(LayerSpec(old.mixer.shrunk(), old.mlp.shrunk()) for old in self.layers),
            rotary=self.rotary and self.rotary.shrunk(),
            init_std=hidden_size**-0.5,
            output_init_std=(hidden_size * len(self.layers)) ** -0.5,
        )
