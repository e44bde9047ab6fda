"""Causal attention within each document of a flat token stream.

Queries are [tokens, heads, head_dim]; keys and values are [tokens, kv_heads, head_dim].
A `window` counts the keys that a query sees, its own included.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Queries that share one explicit mask, so that a mask's size is linear in the length.
_QUERY_BLOCK = 1024
CHUNK = 64  # tokens, in the delta rule's kernels


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    device: torch.device

    @cached_property
    def offsets(self) -> Tensor:
        return self._to_device(torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32))

    @cached_property
    def owners(self) -> Tensor:
        """[tokens] each one's document."""
        return self._to_device(torch.repeat_interleave(torch.tensor(self.lengths)))

    @cached_property
    def chunks(self) -> Tensor:
        """[chunks, 2] each one's document, and its place among that document's chunks."""
        pairs = [
            (document, start // CHUNK)
            for document, length in enumerate(self.lengths)
            for start in range(0, length, CHUNK)
        ]
        return self._to_device(torch.tensor(pairs, dtype=torch.int32))

    def _to_device(self, values: Tensor) -> Tensor:
        if self.device.type != "cuda":
            return values
        return values.pin_memory().to(self.device, non_blocking=True)


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float, window: int | None = None
) -> Tensor:
    owners = documents.owners
    visible = (owners[:, None] == owners) & visible_keys(len(q), len(q), window, q.device)
    k, v = one_per_query_head(k, v, q.shape[1])
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def attention_by_document(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    documents: Documents,
    scale: float,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    pieces = zip(*(tensor.split(list(documents.lengths)) for tensor in (q, k, v)), strict=True)
    return torch.cat([document_attention(q, k, v, scale, window, dropout) for q, k, v in pieces])


def document_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None = None, dropout: float = 0.0
) -> Tensor:
    """One document. There may be more keys than queries, which are then its last tokens."""
    if len(q) == len(k) and (window is None or len(k) <= window):
        return _sdpa(q, k, v, scale=scale, dropout_p=dropout, is_causal=True)
    outputs = []
    end = len(k) - len(q)
    for block in q.split(_QUERY_BLOCK):
        start = 0 if window is None else max(0, end + 1 - window)
        end += len(block)
        mask = visible_keys(len(block), end - start, window, q.device)
        outputs.append(masked_attention(block, k[start:end], v[start:end], mask, scale, dropout))
    return torch.cat(outputs)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, dropout: float = 0.0
) -> Tensor:
    return _sdpa(q, k, v, scale=scale, dropout_p=dropout, attn_mask=visible)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    if q.is_cuda:  # its memory-efficient kernel cannot share keys
        k, v = one_per_query_head(k, v, q.shape[1])
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] > k.shape[1], **options)
    return output.squeeze(0).transpose(0, 1)


def one_per_query_head(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    repeats = heads // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


def visible_keys(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[queries, keys], where the last query sits on the last key."""
    positions = torch.arange(keys, device=device)
    distance = positions[keys - queries :, None] - positions
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)
