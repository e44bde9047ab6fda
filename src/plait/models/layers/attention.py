"""Grouped-query causal attention. TP ranks divide the heads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait.kernels.attention import attention, document_attention
from plait.kernels.pointwise import rotate
from plait.kernels.seeding import derive_seed, seeded
from plait.models.layers.context import BuildContext, KeyValueCache, Stream
from plait.models.layers.linear import ColumnLinear, RowLinear, columns_of
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.context import over_all_tokens
from plait.parallel.subsets import spread, take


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
    gated: bool = False  # each query head comes with a gate on its output

    def build(self, context: BuildContext, layer: int) -> Sublayer:
        return Attention(self, context, layer)

    def flops(self, hidden_size: int, length: int) -> float:
        """Of one document's forward pass."""
        projections = 4 * hidden_size * self.head_dim * (self.heads + self.kv_heads)
        projections += 2 * hidden_size * self.head_dim * self.heads * self.gated
        seen = min(length, self.window or length)
        pairs = seen * (seen + 1) / 2 + (length - seen) * seen
        return length * projections + 4 * pairs * self.heads * self.head_dim

    def kept(self, hidden_size: int) -> Kept:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        normalised = (queries + keys) * (self.qk_norm is not None)
        return Kept(2 * (queries + keys) + normalised + 2 * queries * self.gated, queries)

    def objection_to_tp(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"TP{tp} cannot divide the model's {self.heads} attention heads."
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"TP{tp} neither divides the {self.kv_heads} key/value heads nor is a multiple."
        return None

    def shrunk(self) -> "AttentionSpec":
        window = self.window and min(self.window, 16)  # so that short rows still exceed it
        return replace(self, head_dim=TINY_HEAD_DIM, scale=TINY_HEAD_DIM**-0.5, window=window)


class CausalMixer(Sublayer):
    """What the kinds of attention share, once they have their queries, keys and values."""

    def __init__(
        self, context: BuildContext, layer: int, scale: float, window: int | None = None
    ) -> None:
        super().__init__(context)
        self.layer, self.scale, self.window = layer, scale, window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, stream: Stream) -> Tensor:
        if stream.run.cache is not None:
            k, v = extend_cache(stream.run.cache, self.layer, k, v)
            return document_attention(q, k, v, self.scale, self.window)
        with self.dropout_rate(stream, q.device) as dropout:

            def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                return attention(q, k, v, stream.documents, self.scale, self.window, dropout)

            return over_all_tokens(attend, q, k, v, self.context.cp)

    @contextmanager
    def dropout_rate(self, stream: Stream, device: torch.device) -> Iterator[float]:
        """Seeds the kernel's own dropout for the block."""
        rate = self.context.options.attention_dropout
        if not (self.training and rate):
            yield 0.0
            return
        place = ("attention", self.layer, self.context.tp.group.rank)
        with seeded(derive_seed(stream.batch.dropout_seed, *place), device):
            yield rate


def extend_cache(cache: KeyValueCache, layer: int, *new: Tensor) -> tuple[Tensor, ...]:
    if layer in cache:
        new = tuple(torch.cat(pair) for pair in zip(cache[layer], new, strict=True))
    cache[layer] = new
    return new


class Attention(CausalMixer):
    def __init__(self, spec: AttentionSpec, context: BuildContext, layer: int) -> None:
        super().__init__(context, layer, spec.scale, spec.window)
        self.spec = spec
        heads = context.tp.split(spec.heads, spec.head_dim)
        kv_heads = context.tp.split(spec.kv_heads, spec.head_dim)
        queries = context.tp.split(spec.heads, spec.head_dim * (1 + spec.gated))
        self.q = ColumnLinear(context, queries, bias=spec.qkv_bias)
        self.k = ColumnLinear(context, kv_heads, bias=spec.qkv_bias)
        self.v = ColumnLinear(context, kv_heads, bias=spec.qkv_bias)
        self.out = RowLinear(context, heads, bias=spec.output_bias)
        if spec.qk_norm is not None:
            self.q_norm = spec.qk_norm.build(spec.head_dim, partial_gradient=True)
            self.k_norm = spec.qk_norm.build(spec.head_dim, partial_gradient=True)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        q, k, v = (
            spread(x, stream.subset).unflatten(1, (-1, self.spec.head_dim))  # [tokens, heads, dim]
            for x in columns_of([self.q, self.k, self.v], x, stream)
        )
        if self.spec.gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        if self.spec.qk_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if stream.rotation is not None:
            q, k = (rotate(x, *stream.rotation, self.context.options.compiles) for x in (q, k))
        output = self.attend(q, k, v, stream)
        if self.spec.gated:
            output = output * gate.sigmoid()
        return self.out(take(output.flatten(1), stream.subset), stream)
