"""DeepSeek-V3.2's indexer, which picks the keys to attend to and learns to imitate attention."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from plait.batch import Stat
from plait.kernels.rotary import rotate
from plait.kernels.sparse_attention import SPARSE_ATTENTION, Index, SparseAttention
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import CopiedLinear
from plait.models.layers.norm import NormSpec
from plait.models.layers.rotary import TINY_HEAD_DIM
from plait.parallel.context import all_tokens, over_all_tokens, real_heads

INDEXER_LOSS = "indexer_loss"


@dataclass(frozen=True)
class IndexerSpec:
    heads: int
    head_dim: int
    top_k: int

    def shrunk(self) -> "IndexerSpec":
        return IndexerSpec(self.heads, 2 * TINY_HEAD_DIM, min(self.top_k, 16))


class Indexer(nn.Module):
    """Every TP and CP rank scores all the tokens, since each needs the choice for its own heads."""

    def __init__(
        self, spec: IndexerSpec, context: BuildContext, q_rank: int, heads: int, scale: float
    ) -> None:
        """`heads` and `scale` are the main attention's."""
        super().__init__()
        self.spec, self.context, self._heads, self._scale = spec, context, heads, scale
        self._select = context.kernels.choose(SPARSE_ATTENTION)
        self.q = CopiedLinear(context, q_rank, spec.heads * spec.head_dim)
        self.k = CopiedLinear(context, context.hidden_size, spec.head_dim)
        self.key_norm = NormSpec("layer", 1e-6).build(spec.head_dim, partial_gradient=True)
        self.head_weights = CopiedLinear(context, context.hidden_size, spec.heads)

    def forward(self, x: Tensor, q_latent: Tensor, stream: Stream) -> Index:
        assert stream.rotation is not None
        spec = self.spec
        q = rotate(self.q(q_latent, stream).unflatten(1, (spec.heads, -1)), *stream.rotation)
        k = rotate(self.key_norm(self.k(x, stream))[:, None], *stream.rotation)[:, 0]
        weights = self.head_weights(x, stream).float() * (spec.heads * spec.head_dim) ** -0.5
        return Index(*(all_tokens(part, self.context.cp) for part in (q, weights, k)))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, index: Index, stream: Stream, dropout: float
    ) -> Tensor:
        options, cp = self.context.options, self.context.cp
        learns = stream.run.step is not None and INDEXER_LOSS in options.layer_losses
        mean = partial(self._mean_over_heads, real_heads(q.shape[1], cp)) if learns else None
        sparse = SparseAttention(
            self._select,
            self._scale,
            self.spec.top_k,
            dropout,
            mean,
            options.indexer_loss_is_sparse,
        )
        if stream.run.cache is not None:
            return sparse(q, k, v, index)[0]

        def each_document(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            lengths = list(stream.documents.lengths)
            pieces = zip(*(x.split(lengths) for x in (q, k, v, *index)), strict=True)
            results = [sparse(q, k, v, Index(*rest)) for q, k, v, *rest in pieces]
            output, divergences = (torch.cat(parts) for parts in zip(*results, strict=True))
            return self._add_loss(output, divergences, stream) if learns else output

        return over_all_tokens(each_document, q, k, v, cp)

    def _mean_over_heads(self, heads_here: int, probabilities: Tensor) -> Tensor:
        total = probabilities[:heads_here].sum(0).contiguous()
        return self.context.cp.sum_(self.context.tp.group.sum_(total)) / self._heads

    def _add_loss(self, output: Tensor, divergences: Tensor, stream: Stream) -> Tensor:
        context, step = self.context, stream.run.step
        assert step is not None
        copies = context.tp.group.size * context.cp.size  # ranks that compute this same loss
        is_real = all_tokens(stream.batch.is_real.float(), context.cp)
        shares = is_real / (max(step.tokens[stream.depth], 1) * copies)
        # Megatron logs this loss with its coefficient.
        total = context.options.layer_losses[INDEXER_LOSS] * (divergences * shares).sum()
        return stream.add_loss(output, INDEXER_LOSS, Stat(total, shares.sum()), coefficient=1.0)
