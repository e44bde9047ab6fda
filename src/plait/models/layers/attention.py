"""Grouped-query causal attention. TP ranks divide the heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from plait.kernels.attention import attention, document_attention
from plait.kernels.pointwise import rotate
from plait.kernels.seeding import derive_seed, seeded
from plait.models.layers.context import BuildContext, KeyValueCache, Stream
from plait.models.layers.linear import ColumnLinear, RowLinear
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.parallel.context import over_all_tokens


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: NormSpec | None = None
    window: int | None = None

    def build(self, context: BuildContext, layer: int) -> nn.Module:
        return Attention(self, context, layer)

    def flops(self, hidden_size: int, length: int) -> float:
        """Of one document's forward pass."""
        projections = 4 * hidden_size * self.head_dim * (self.heads + self.kv_heads)
        seen = min(length, self.window or length)
        pairs = seen * (seen + 1) / 2 + (length - seen) * seen
        return length * projections + 4 * pairs * self.heads * self.head_dim

    def objection_to_tp(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"TP{tp} cannot divide the model's {self.heads} attention heads."
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"TP{tp} neither divides the {self.kv_heads} key/value heads nor is a multiple."
        return None

    def shrunk(self) -> "AttentionSpec":
        window = self.window and min(self.window, 16)  # so that short rows still exceed it
        return replace(self, head_dim=TINY_HEAD_DIM, scale=TINY_HEAD_DIM**-0.5, window=window)


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, context: BuildContext, layer: int) -> None:
        super().__init__()
        self.spec, self.context, self.layer = spec, context, layer
        heads = context.tp.split(spec.heads, spec.head_dim)
        kv_heads = context.tp.split(spec.kv_heads, spec.head_dim)
        self.q = ColumnLinear(context, heads, bias=spec.qkv_bias)
        self.k = ColumnLinear(context, kv_heads, bias=spec.qkv_bias)
        self.v = ColumnLinear(context, kv_heads, bias=spec.qkv_bias)
        self.out = RowLinear(context, heads, bias=spec.output_bias)
        if spec.qk_norm is not None:
            self.q_norm = spec.qk_norm.build(spec.head_dim, partial_gradient=True)
            self.k_norm = spec.qk_norm.build(spec.head_dim, partial_gradient=True)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        q, k, v = (
            projection(x, stream).unflatten(1, (-1, self.spec.head_dim))  # [tokens, heads, dim]
            for projection in (self.q, self.k, self.v)
        )
        if self.spec.qk_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if stream.rotation is not None:
            q, k = rotate(q, *stream.rotation), rotate(k, *stream.rotation)
        if stream.cache is None:
            output = over_all_tokens(
                lambda q, k, v: self._attend(q, k, v, stream), q, k, v, self.context.cp
            )
        else:
            output = self._attend_to_cache(q, k, v, stream.cache)
        return self.out(output.flatten(1), stream)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, stream: Stream) -> Tensor:
        arguments = (q, k, v, stream.documents, self.spec.scale, self.spec.window)
        if not (self.training and self.context.attention_dropout):
            return attention(*arguments)
        place = ("attention", self.layer, self.context.tp.group.rank)
        with seeded(derive_seed(stream.dropout_seed, *place), q.device):
            return attention(*arguments, dropout=self.context.attention_dropout)

    def _attend_to_cache(self, q: Tensor, k: Tensor, v: Tensor, cache: KeyValueCache) -> Tensor:
        if self.layer in cache:
            earlier_k, earlier_v = cache[self.layer]
            k, v = torch.cat([earlier_k, k]), torch.cat([earlier_v, v])
        cache[self.layer] = k, v
        return document_attention(q, k, v, self.spec.scale, self.spec.window)
