"""Context parallelism: ranks divide the tokens, and trade them for heads around attention.

Token t lives on rank t mod size. Unlike contiguous parts, that also spreads the supervised tokens,
and so the output head's work, evenly.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.parallel.collectives import Group, with_backward

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def over_all_tokens(attend: Attend, q: Tensor, k: Tensor, v: Tensor, group: Group) -> Tensor:
    """Run `attend` on every token and a share of the heads. Shapes are [tokens, heads, dim]."""
    if group.size == 1:
        return attend(q, k, v)
    heads, kv_heads = q.shape[1], k.shape[1]
    if kv_heads % group.size:
        # A key head cannot be cut, so ranks get copies: one each where that lines up with the
        # query heads, else one for each query head. Zero heads then even out the shares.
        lines_up = group.size % kv_heads == 0 and heads % group.size == 0
        copies = (group.size if lines_up else heads) // kv_heads
        k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
        if spare := -heads % group.size:
            q, k, v = (F.pad(x, (0, 0, 0, spare)) for x in (q, k, v))

    # One exchange carries all three: [ranks, tokens, a rank's channels].
    shares = [x.unflatten(1, (group.size, -1)).transpose(0, 1) for x in (q, k, v)]
    received = _exchange(torch.cat([share.flatten(2) for share in shares], dim=2), group)
    in_order = received.transpose(0, 1).flatten(0, 1)
    pieces = in_order.split([share.shape[2] * share.shape[3] for share in shares], dim=1)
    q, k, v = (x.unflatten(1, share.shape[2:]) for x, share in zip(pieces, shares, strict=True))

    output = attend(q, k, v).unflatten(0, (-1, group.size)).transpose(0, 1)
    return _exchange(output, group).transpose(0, 1).flatten(1, 2)[:, :heads]


def real_heads(heads: int, group: Group) -> int:
    """How many of the heads that `attend` gets on this rank are not zero heads."""
    share = -(-heads // group.size)
    return max(0, min(share, heads - group.rank * share))


def own_heads(x: Tensor, group: Group) -> Tensor:
    """From [heads, ...] to the heads that `attend` gets on this rank, zero heads included."""
    padding = x.new_zeros(-len(x) % group.size, *x.shape[1:])
    return torch.cat([x, padding]).chunk(group.size)[group.rank]


def all_tokens(x: Tensor, group: Group) -> Tensor:
    """Every token on every rank, in order. Each rank then contributes part of the gradient."""
    if group.size == 1:
        return x
    by_rank = with_backward(x, group.gather, group.sum_scatter).unflatten(0, (group.size, -1))
    return by_rank.transpose(0, 1).flatten(0, 1)


def _exchange(x: Tensor, group: Group) -> Tensor:
    return with_backward(x, group.exchange, group.exchange)
