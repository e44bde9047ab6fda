"""The gated delta rule and its short convolution, over a flat stream of documents.

`owners` gives each token's document. Queries and keys are [tokens, heads, key_dim], values are
[tokens, heads, value_dim], and `strengths` (β) and `log_decays` (g) are [tokens, heads].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64


def causal_convolution(x: Tensor, taps: Tensor, owners: Tensor) -> Tensor:
    """Depthwise: `x` is [tokens, channels], and `taps` is [channels, width], the newest last."""
    wide, taps = x.float(), taps.float()
    output = wide * taps[:, -1]
    for lag in range(1, min(taps.shape[1], len(x))):
        is_inside = (owners[lag:] == owners[:-lag])[:, None]
        earlier = torch.where(is_inside, wide[:-lag], 0)
        output = output.addcmul(F.pad(earlier, (0, 0, lag, 0)), taps[:, -1 - lag])
    return output


def plain_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor, owners: Tensor
) -> Tensor:
    state, outputs = q.new_zeros(*q.shape[1:], v.shape[2]), []
    for t in range(len(q)):
        state = state * log_decays[t].exp()[:, None, None] * (owners[t] == owners[t - 1])
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", strengths[t], k[t], error)
        outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
    return torch.stack(outputs)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    strengths: Tensor,
    log_decays: Tensor,
    owners: Tensor,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, [heads, key_dim, value_dim]. `state` is the first's.

    A chunk may span documents: a boundary is a decay to nothing, so no document is padded.
    """
    tokens, size = len(q), min(_CHUNK, len(q))
    spare = -tokens % size

    def in_chunks(x: Tensor) -> Tensor:
        """[chunks, heads, size, channels]. Added tokens neither write nor decay."""
        padded = F.pad(x, (0, 0, 0, 0, 0, spare))
        return padded.unflatten(0, (-1, size)).transpose(1, 2).contiguous()

    q, k, v, strengths, log_decays = map(
        in_chunks, (q, k, v, strengths[..., None], log_decays[..., None])
    )
    between, since_start = _decays(log_decays, torch.cat([owners, owners[-1:].expand(spare)]))
    # A token's write depends on the chunk's earlier ones, which makes a triangular system.
    coupling = (k * strengths) @ k.mT * between
    targets = torch.cat([v, k * since_start], dim=-1) * strengths
    solved = torch.linalg.solve_triangular(coupling, targets, upper=False, unitriangular=True)
    own_writes, state_reads = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    lasting_keys = k.mT * between[..., -1:, :]

    state = q.new_zeros(q.shape[1], k.shape[-1], v.shape[-1]) if state is None else state
    states, writes = [], []
    for own, reads, keys, kept in zip(
        own_writes, state_reads, lasting_keys, since_start[..., -1:, :], strict=True
    ):
        states.append(state)
        writes.append(torch.baddbmm(own, reads, state, alpha=-1))
        state = torch.baddbmm(state * kept, keys, writes[-1])
    output = (q * since_start) @ torch.stack(states) + (q @ k.mT * between) @ torch.stack(writes)
    return output.transpose(1, 2).flatten(0, 1)[:tokens], state


def _decays(log_decays: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """What is left at token i of token j's write, [.., i, j], and of the chunk's first state."""
    size = log_decays.shape[-2]
    owners = owners.view(-1, 1, size, 1)
    before = torch.cat([owners[:1, :, :1], owners[:-1, :, -1:]])
    # Summed anew for each pair. A difference of running sums would round by the place in the chunk.
    sums = log_decays.expand(-1, -1, -1, size).tril(-1).cumsum(-2)
    between = torch.where((owners == owners.mT).tril(), sums.exp(), 0)
    return between, torch.where(owners == before, log_decays.cumsum(-2).exp(), 0)
