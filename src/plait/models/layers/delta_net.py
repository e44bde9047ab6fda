"""Qwen3.5's gated delta net, a linear attention. TP ranks divide the heads."""

import math
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from plait.kernels.attention import CHUNK
from plait.kernels.gated_norm import GATED_NORM
from plait.kernels.recurrence import DELTA_RULE, History, Projections, Sizes, Weights, recur_further
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import ColumnLinear, RowLinear, columns_of
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.context import over_all_tokens, own_heads
from plait.parallel.sharding import Init, ParameterSpec, Split, declare
from plait.parallel.subsets import spread, take


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution_width: int
    eps: float

    def build(self, context: BuildContext, layer: int) -> Sublayer:
        return DeltaNet(self, context, layer)

    def sizes(self, key_heads: int) -> Sizes:
        sharing = self.value_heads // self.key_heads
        return Sizes(key_heads, sharing, self.key_dim, self.value_dim, self.convolution_width)

    def flops(self, hidden_size: int, length: int) -> float:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        projections = 2 * hidden_size * (2 * keys + 3 * values + 2 * self.value_heads)
        return length * (projections + 6 * values * self.key_dim)

    def kept(self, hidden_size: int, fast: bool = False) -> Kept:
        """With `fast`, the layer runs fla's kernels and the compiled norm."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        if not fast:
            return Kept(2 * keys + 4 * values, values, passing=60 * values)
        # fla keeps the convolution's outputs too, and a triangular matrix for each chunk. Its
        # backward pass makes each chunk's state, and that state's gradient.
        triangles, states = self.value_heads * CHUNK, values * self.key_dim / CHUNK
        return Kept(4 * keys + 4 * values + triangles, values, passing=9 * values + 2 * states)

    def objection_to_tp(self, tp: int) -> str | None:
        if self.key_heads % tp:
            return f"TP{tp} cannot divide the delta net's {self.key_heads} key heads."
        return None

    def shrunk(self) -> "DeltaNetSpec":
        return replace(self, key_dim=TINY_HEAD_DIM, value_dim=TINY_HEAD_DIM)


class _Taps(nn.Module):
    weight: nn.Parameter

    def __init__(self, channels: Split, width: int) -> None:
        super().__init__()
        declare(self, "weight", ParameterSpec((channels, width), Init(bound=width**-0.5)))


class DeltaNet(Sublayer):
    decay_log_rate: nn.Parameter
    decay_bias: nn.Parameter

    def __init__(self, spec: DeltaNetSpec, context: BuildContext, layer: int) -> None:
        super().__init__(context)
        self.spec, self.layer, tp = spec, layer, context.tp
        self._key_heads = spec.key_heads // tp.group.size
        keys, heads = tp.split(spec.key_heads, spec.key_dim), tp.split(spec.value_heads)
        values = tp.split(spec.value_heads, spec.value_dim)
        self.query = ColumnLinear(context, keys)
        self.key = ColumnLinear(context, keys)
        self.value = ColumnLinear(context, values)
        self.query_taps = _Taps(keys, spec.convolution_width)
        self.key_taps = _Taps(keys, spec.convolution_width)
        self.value_taps = _Taps(values, spec.convolution_width)
        self.strength = ColumnLinear(context, heads)
        self.decay = ColumnLinear(context, heads)
        declare(self, "decay_log_rate", ParameterSpec((heads,), Init(bound=math.log(16))))
        declare(self, "decay_bias", ParameterSpec((heads,), Init(constant=1)))
        self.gate = ColumnLinear(context, values)
        self.norm = NormSpec("rms", spec.eps).build(spec.value_dim, partial_gradient=True)
        self.output = RowLinear(context, values, bias=False)

        # After the CP ranks' exchange, each has an equal share of the heads, zero heads included.
        sizes = spec.sizes(math.ceil(self._key_heads / context.cp.size))
        self._recurrence = context.kernels.choose(DELTA_RULE, sizes)
        self._gated_norm = context.kernels.choose(
            GATED_NORM, self._key_heads * sizes.sharing, spec.value_dim, spec.eps
        )

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        layers = (self.query, self.key, self.value, self.strength, self.decay, self.gate)
        *parts, gate = columns_of(layers, x, stream)
        parts = [spread(part, stream.subset).unflatten(1, (self._key_heads, -1)) for part in parts]
        read = take(self._recur_over_all_tokens(Projections(*parts), stream), stream.subset)
        read, gate = (part.reshape(len(x), -1, self.spec.value_dim) for part in (read, gate))
        gated = self._gated_norm(read, gate, cast(Tensor, self.norm.weight), self.spec.eps)
        return self.output(gated.flatten(1), stream)

    def _recur_over_all_tokens(self, x: Projections, stream: Stream) -> Tensor:
        if self.context.cp.size == 1:
            return self._recur(x, stream)

        def recur(mixed: Tensor, strengths: Tensor, decays: Tensor) -> Tensor:
            q, k, v = mixed.split([x.q.shape[2], x.k.shape[2], x.v.shape[2]], dim=2)
            return self._recur(Projections(q, k, v, strengths, decays), stream)

        mixed = torch.cat([x.q, x.k, x.v], dim=2)
        return over_all_tokens(recur, mixed, x.strengths, x.decays, self.context.cp)

    def _recur(self, x: Projections, stream: Stream) -> Tensor:
        weights, cache = self._own_weights(), stream.run.cache
        if cache is None:
            return self._recurrence(x, weights, stream.documents)
        history = History(*cache[self.layer]) if self.layer in cache else None
        output, cache[self.layer] = recur_further(x, weights, history)
        return output

    def _own_weights(self) -> Weights:
        """Those that act between the CP ranks' exchanges, by key head."""
        taps = (self.query_taps.weight, self.key_taps.weight, self.value_taps.weight)
        weights = [
            weight.unflatten(0, (self._key_heads, -1))
            for weight in (*taps, self.decay_log_rate, self.decay_bias)
        ]
        if self.context.cp.size > 1:
            weights = [own_heads(weight, self.context.cp) for weight in weights]
        return Weights(*weights)
