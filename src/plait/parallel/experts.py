"""Sends each token to its experts, wherever they are, and brings the results back."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.parallel.collectives import Group, with_backward

# (rows sorted by this rank's experts, each row's routing weight, rows for each expert) to outputs
RunExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


def count_choices(choices: Tensor, experts: int) -> Tensor:
    """Unlike bincount, this does not wait for a GPU."""
    flat = choices.flatten()
    return flat.new_zeros(experts).index_add_(0, flat, torch.ones_like(flat))


def through_experts(
    run: RunExperts, x: Tensor, choices: Tensor, weights: Tensor, experts: int, ep: Group
) -> Tensor:
    """`x` is [tokens, hidden]; `choices` and `weights` are [tokens, top_k]. No token is dropped."""
    order = choices.flatten().argsort(stable=True)
    token_of_row, rows_of_token = order // choices.shape[1], order.argsort().view_as(choices)

    # Each is the other's backward pass. Gathering, unlike scattering, sums in a fixed order.
    def spread(tokens: Tensor) -> Tensor:
        return tokens.index_select(0, token_of_row)

    def collect(rows: Tensor) -> Tensor:
        return F.embedding_bag(rows_of_token, rows, mode="sum")

    rows, row_weights = with_backward(x, spread, collect), weights.flatten()[order]
    counts = count_choices(choices, experts)
    if ep.size == 1:
        outputs = run(rows, row_weights, counts)
    else:
        outputs = _run_on_owners(run, rows, row_weights, counts, ep)
    return with_backward(outputs, collect, spread)


def _run_on_owners(
    run: RunExperts, rows: Tensor, weights: Tensor, counts: Tensor, ep: Group
) -> Tensor:
    arriving = ep.exchange(counts).view(ep.size, -1)  # [ranks, this rank's experts]
    sent, received = torch.stack([counts.view(ep.size, -1).sum(1), arriving.sum(1)]).tolist()
    outward = partial(ep.exchange_uneven, sent=sent, received=received)
    homeward = partial(ep.exchange_uneven, sent=received, received=sent)

    # Rows arrive by rank, and are needed by expert.
    experts = torch.arange(arriving.shape[1], device=rows.device).repeat(ep.size)
    order = experts.repeat_interleave(arriving.flatten(), output_size=sum(received))
    order = order.argsort(stable=True)
    back = order.argsort()

    def deliver(tensor: Tensor) -> Tensor:
        return outward(tensor).index_select(0, order)

    def send_home(tensor: Tensor) -> Tensor:
        return homeward(tensor.index_select(0, back))

    rows, weights = (with_backward(tensor, deliver, send_home) for tensor in (rows, weights))
    return with_backward(run(rows, weights, arriving.sum(0)), send_home, deliver)
