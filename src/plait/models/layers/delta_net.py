"""Qwen3.5's gated delta net, a linear attention. TP ranks divide the heads."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait.kernels.delta_rule import causal_convolution, delta_rule
from plait.models.layers.context import BuildContext, KeyValueCache, Stream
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

    def flops(self, hidden_size: int, length: int) -> float:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        projections = 2 * hidden_size * (2 * keys + 3 * values + 2 * self.value_heads)
        return length * (projections + 6 * values * self.key_dim)

    def kept(self, hidden_size: int) -> Kept:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return Kept(2 * keys + 5 * values, values, passing=60 * values)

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

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        def by_head(*layers: ColumnLinear) -> Tensor:
            """[tokens, key heads, channels]: each with the value heads that share it."""
            parts = (spread(part, stream.subset) for part in columns_of(layers, x, stream))
            return torch.cat([part.unflatten(1, (self._key_heads, -1)) for part in parts], dim=2)

        def recur(mixed: Tensor, strengths: Tensor, decays: Tensor) -> Tensor:
            inputs = (mixed, strengths, decays, *self._own_weights())
            if stream.run.cache is not None:
                return self._recur_further(stream.run.cache, *inputs)
            if not torch.is_grad_enabled():
                return self._recur(stream.documents.owners, *inputs)[0]
            # Its fp32 steps would keep several times what the rest of the layer does.
            return checkpoint(self._recur, stream.documents.owners, *inputs, use_reentrant=False)[0]

        mixed = by_head(self.query, self.key, self.value)
        read = over_all_tokens(
            recur, mixed, by_head(self.strength), by_head(self.decay), self.context.cp
        )
        read = take(read, stream.subset).reshape(len(x), -1, self.spec.value_dim)
        normal = self.norm(read).flatten(1)
        return self.output(normal * F.silu(self.gate(x, stream)), stream)

    def _own_weights(self) -> list[Tensor]:
        """Those that act between the CP ranks' exchanges, by key head."""
        heads = (self._key_heads, -1)
        parts = (self.query_taps, self.key_taps, self.value_taps)
        taps = torch.cat([part.weight.unflatten(0, heads) for part in parts], dim=1)
        weights = (taps, self.decay_log_rate.view(heads), self.decay_bias.view(heads))
        return [own_heads(weight, self.context.cp) for weight in weights]

    def _recur(
        self,
        owners: Tensor,
        mixed: Tensor,
        strengths: Tensor,
        decays: Tensor,
        taps: Tensor,
        log_rates: Tensor,
        biases: Tensor,
        state: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """While generating, `mixed` and `owners` start with earlier tokens for the convolution."""
        spec, new = self.spec, slice(-len(strengths), None)
        convolved = causal_convolution(mixed.flatten(1), taps.flatten(0, 1), owners)[new]
        channels = F.silu(convolved).unflatten(1, mixed.shape[1:])
        q, k, v = channels.tensor_split([spec.key_dim, 2 * spec.key_dim], dim=2)
        sharing = spec.value_heads // spec.key_heads
        q, k = (_unit_length(x).repeat_interleave(sharing, dim=1) for x in (q, k))
        log_decays = -log_rates.float().exp() * F.softplus(decays.float() + biases.float())
        output, state = delta_rule(
            q * spec.key_dim**-0.5,
            k,
            v.reshape(len(v), -1, spec.value_dim),
            strengths.float().sigmoid().flatten(1),
            log_decays.flatten(1),
            owners[new],
            state,
        )
        return output.reshape(v.shape).to(mixed.dtype), state

    def _recur_further(self, cache: KeyValueCache, mixed: Tensor, *rest: Tensor) -> Tensor:
        earlier, *state = cache.get(self.layer, (mixed[:0],))
        mixed = torch.cat([earlier, mixed])
        owners = torch.zeros(len(mixed), dtype=torch.int64, device=mixed.device)
        output, last_state = self._recur(owners, mixed, *rest, *state)
        cache[self.layer] = (mixed[-self.spec.convolution_width :], last_state)
        return output


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
