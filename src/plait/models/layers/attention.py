"""Grouped-query causal attention. TP ranks divide the heads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.attention import document_attention
from plait.kernels.flash_attention import ATTENTION, AttentionSizes
from plait.kernels.norms import NORM_ROPE
from plait.kernels.rotary import ROPE
from plait.kernels.seeding import derive_seed, seeded
from plait.models.layers.context import BuildContext, KeyValueCache, Stream
from plait.models.layers.linear import ColumnLinear, RowLinear, columns_of
from plait.models.layers.norm import Norm, NormSpec
from plait.models.layers.recompute import forgetting
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.models.layers.sublayer import Kept, Sublayer
from plait.parallel.context import over_all_tokens
from plait.parallel.sharding import Split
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
        always = 2 * (queries + keys) + normalised + 2 * queries * self.gated
        # Without a gate, the last matmul's input is the output that attention keeps anyway.
        return Kept(always, queries * self.gated, forgettable=normalised)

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
        self, context: BuildContext, layer: int, scale: float, sizes: AttentionSizes
    ) -> None:
        super().__init__(context)
        self.layer, self.scale, self.window = layer, scale, sizes.window
        has_dropout = context.options.attention_dropout > 0
        self._attend = context.kernels.choose(ATTENTION, sizes._replace(has_dropout=has_dropout))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, stream: Stream) -> Tensor:
        if stream.run.cache is not None:
            k, v = extend_cache(stream.run.cache, self.layer, k, v)
            return document_attention(q, k, v, self.scale, self.window)
        with self.dropout_rate(stream, q.device) as dropout:

            def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                options = stream.documents, self.scale, self.window, dropout
                if (narrower := q.shape[-1] - v.shape[-1]) > 0:  # The kernels need equal widths.
                    return self._attend(q, k, F.pad(v, (0, narrower)), *options)[..., :-narrower]
                return self._attend(q, k, v, *options)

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
        sizes = AttentionSizes(spec.head_dim, spec.heads // spec.kv_heads, spec.window)
        super().__init__(context, layer, spec.scale, sizes)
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
        self._norm_and_rotate_q = self._norm_and_rotation(heads, getattr(self, "q_norm", None))
        self._norm_and_rotate_k = self._norm_and_rotation(kv_heads, getattr(self, "k_norm", None))
        # A norm keeps its input in any case, so its output is cheap to forget.
        self._recomputes = context.options.recompute_activations and spec.qk_norm is not None

    def _norm_and_rotation(
        self, split: Split, norm: Norm | None
    ) -> Callable[[Tensor, Any], Tensor]:
        """Return the step that normalises and rotates queries or keys, if the model does so."""
        kernels, pairs = self.context.kernels, self.context.rotated_pairs
        head_dim = self.spec.head_dim
        sizes = (split.stop - split.start) // head_dim, head_dim, pairs
        if not pairs:
            return lambda x, _: x if norm is None else norm(x)
        if norm is None:
            rotate = kernels.choose(ROPE, *sizes)
            return lambda x, stream: rotate(x, *stream.rotation)
        both: Callable[..., Tensor] = kernels.choose(NORM_ROPE, *sizes, norm.options)
        return lambda x, stream: both(x, norm.weight, *stream.rotation, norm.options)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        q, k, v = (
            spread(x, stream.subset).unflatten(1, (-1, self.spec.head_dim))  # [tokens, heads, dim]
            for x in columns_of([self.q, self.k, self.v], x, stream)
        )
        if self.spec.gated:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        queries = partial(self._norm_and_rotate_q, q, stream)
        keys = partial(self._norm_and_rotate_k, k, stream)
        q, k = queries(), keys()
        with forgetting(self._recomputes, (q, queries), (k, keys)):
            output = self.attend(q, k, v, stream)
        if self.spec.gated:
            output = output * gate.sigmoid()
        return self.out(take(output.flatten(1), stream.subset), stream)
