"""DeepSeek's sparse attention: an indexer scores the keys, and each query sees only the best."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plait.kernels.attention import masked_attention, visible_keys

# Queries whose scores exist at once, which keeps memory linear in the length.
_QUERY_BLOCK = 256


class Index(NamedTuple):
    queries: Tensor  # [tokens, heads, dim]
    head_weights: Tensor  # [tokens, heads]
    keys: Tensor  # [tokens, dim]


@dataclass(frozen=True)
class SparseAttention:
    scale: float
    top_k: int
    dropout: float = 0.0
    # From this rank's attention probabilities [heads, queries, keys] to the mean over all heads.
    # Without it, no divergence is computed.
    mean_over_heads: Callable[[Tensor], Tensor] | None = None
    selected_only: bool = False  # the divergence covers the selected keys, not all earlier ones

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, index: Index) -> tuple[Tensor, Tensor]:
        """One document's output, and for each query KL(attention ‖ indexer).

        There may be more keys than queries, which are then the document's last tokens.
        """
        results = []
        end = len(k) - len(q)
        for blocks in zip(*(x.split(_QUERY_BLOCK) for x in (q, *index[:2])), strict=True):
            end += len(blocks[0])
            inputs = (*blocks, k[:end], v[:end], index.keys[:end])
            if len(q) > _QUERY_BLOCK and torch.is_grad_enabled():
                results.append(checkpoint(self._block, *inputs, use_reentrant=False))
            else:
                results.append(self._block(*inputs))
        outputs, divergences = zip(*results, strict=True)
        return torch.cat(outputs), torch.cat(divergences)

    def _block(
        self, q: Tensor, index_q: Tensor, weights: Tensor, k: Tensor, v: Tensor, index_k: Tensor
    ) -> tuple[Tensor, Tensor]:
        causal = visible_keys(len(q), len(k), None, q.device)
        by_head = torch.einsum("qhd,kd->qhk", index_q.float(), index_k.float()).relu()
        scores = torch.einsum("qh,qhk->qk", weights.float(), by_head)
        selected = causal
        if len(k) > self.top_k:
            # ReLU makes ties common. A stable sort gives them to the earlier key on every device.
            ranking = scores.detach().masked_fill(~causal, -torch.inf)
            best = ranking.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
            selected = torch.zeros_like(causal).scatter_(1, best, True) & causal
        output = masked_attention(q, k, v, selected, self.scale, self.dropout)
        if self.mean_over_heads is None:
            return output, scores.new_zeros(len(q))

        hidden = ~(selected if self.selected_only else causal)
        with torch.no_grad():
            logits = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * self.scale
            target = self.mean_over_heads(logits.masked_fill_(hidden, -torch.inf).softmax(-1))
        predicted = scores.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(hidden, 0)
        return output, (torch.xlogy(target, target) - target * predicted).sum(-1)
