"""DeepSeek's multi-head latent attention, with or without a sparse indexer."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from plait.kernels.flash_attention import AttentionSizes
from plait.kernels.rotary import ROPE
from plait.models.layers.attention import CausalMixer, extend_cache
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.indexer import Indexer, IndexerSpec
from plait.models.layers.linear import ColumnLinear, CopiedLinear, RowLinear
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.subsets import spread, take

_LATENT_NORM = NormSpec("rms", 1e-6)  # whatever the config says, as in transformers


@dataclass(frozen=True)
class LatentAttentionSpec:
    heads: int
    q_rank: int | None  # None: queries come straight from the input
    kv_rank: int
    plain_dim: int  # a query's or key's channels that are not rotated
    rotary_dim: int
    value_dim: int
    scale: float
    interleaved: bool  # rotated channels pair up with their neighbours
    bias: bool = False
    indexer: IndexerSpec | None = None

    def build(self, context: BuildContext, layer: int) -> Sublayer:
        return LatentAttention(self, context, layer)

    def flops(self, hidden_size: int, length: int) -> float:
        key_dim = self.plain_dim + self.rotary_dim
        weights = (
            hidden_size * (self.q_rank or 0)
            + (self.q_rank or hidden_size) * self.heads * key_dim
            + hidden_size * (self.kv_rank + self.rotary_dim)
            + self.kv_rank * self.heads * (self.plain_dim + self.value_dim)
            + self.heads * self.value_dim * hidden_size
        )
        return 2 * length * weights + length * (length + 1) * self.heads * (
            key_dim + self.value_dim
        )

    def kept(self, hidden_size: int) -> Kept:
        key_dim = self.plain_dim + self.rotary_dim  # values are widened to it
        latent = 2 * ((self.q_rank or 0) + self.kv_rank) + self.rotary_dim
        index = (self.indexer.heads + 2) * self.indexer.head_dim if self.indexer else 0
        return Kept(latent + 4 * self.heads * key_dim + index, self.heads * self.value_dim)

    def objection_to_tp(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"TP{tp} cannot divide the model's {self.heads} attention heads."
        return None

    def shrunk(self) -> "LatentAttentionSpec":
        return replace(
            self,
            q_rank=self.q_rank and 16,
            kv_rank=16,
            plain_dim=TINY_HEAD_DIM,
            rotary_dim=TINY_HEAD_DIM,
            value_dim=TINY_HEAD_DIM,
            scale=(2 * TINY_HEAD_DIM) ** -0.5,
            indexer=self.indexer and self.indexer.shrunk(),
        )


class LatentAttention(CausalMixer):
    """TP ranks divide the heads, and each computes the small latent vectors for itself."""

    def __init__(self, spec: LatentAttentionSpec, context: BuildContext, layer: int) -> None:
        sizes = AttentionSizes(spec.plain_dim + spec.rotary_dim, queries_per_key=1)
        super().__init__(context, layer, spec.scale, sizes)
        self.spec = spec
        hidden, tp, kernels = context.hidden_size, context.tp, context.kernels
        latent_norm = partial(_LATENT_NORM.build, partial_gradient=True, kernels=kernels)
        heads = spec.heads // tp.group.size
        self._turn = kernels.choose(ROPE, heads, spec.rotary_dim, context.rotated_pairs)
        queries = tp.split(spec.heads, spec.plain_dim + spec.rotary_dim)
        if spec.q_rank is None:
            self.q = ColumnLinear(context, queries)
        else:
            self.q_down = CopiedLinear(context, hidden, spec.q_rank, bias=spec.bias)
            self.q_down_norm = latent_norm(spec.q_rank)
            self.q_up = ColumnLinear(context, queries, inputs=spec.q_rank)
        self.kv_down = CopiedLinear(context, hidden, spec.kv_rank + spec.rotary_dim, bias=spec.bias)
        self.kv_down_norm = latent_norm(spec.kv_rank)
        keys_and_values = tp.split(spec.heads, spec.plain_dim + spec.value_dim)
        self.kv_up = ColumnLinear(context, keys_and_values, inputs=spec.kv_rank)
        self.out = RowLinear(context, tp.split(spec.heads, spec.value_dim), bias=spec.bias)
        if spec.indexer is not None:
            assert spec.q_rank is not None
            self.indexer = Indexer(spec.indexer, context, spec.q_rank, spec.heads, spec.scale)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        spec, subset = self.spec, stream.subset
        if spec.q_rank is None:
            q = self.q(x, stream)
        else:
            q_latent = self.q_down_norm(self.q_down(x, stream))
            q = self.q_up(q_latent, stream)
        q = spread(q, subset).unflatten(1, (-1, spec.plain_dim + spec.rotary_dim))  # by head
        q_plain, q_rotary = q.split([spec.plain_dim, spec.rotary_dim], dim=-1)
        q = torch.cat([q_plain, self._rotate(q_rotary, stream)], dim=-1)

        kv_latent, k_rotary = self.kv_down(x, stream).split([spec.kv_rank, spec.rotary_dim], dim=-1)
        kv = spread(self.kv_up(self.kv_down_norm(kv_latent), stream), subset)
        k_plain, v = kv.unflatten(1, (q.shape[1], -1)).split([spec.plain_dim, spec.value_dim], -1)
        k_rotary = self._rotate(spread(k_rotary, subset)[:, None], stream).expand(
            -1, q.shape[1], -1
        )
        k = torch.cat([k_plain, k_rotary], dim=-1)

        if spec.indexer is None:
            output = self.attend(q, k, v, stream)
        else:
            index = self.indexer(*(spread(x.detach(), subset) for x in (x, q_latent)), stream)
            if stream.run.cache is not None:
                k, v, keys = extend_cache(stream.run.cache, self.layer, k, v, index.keys)
                index = index._replace(keys=keys)
            with self.dropout_rate(stream, q.device) as dropout:
                output = self.indexer.attend(q, k, v, index, stream, dropout)
        return self.out(take(output.flatten(1), subset), stream)

    def _rotate(self, x: Tensor, stream: Stream) -> Tensor:
        assert stream.rotation is not None
        if self.spec.interleaved:  # queries and keys are reordered alike, so it needs no undoing
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return self._turn(x, *stream.rotation)
