"""The token embedding and the output head. TP ranks divide the vocabulary, with no added rows."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from plait.kernels.embedding import embed
from plait.models.layers.context import BuildContext
from plait.parallel.sharding import Init, ParameterSpec, declare


class TokenMatrix(nn.Module):
    """One row for each token: an embedding, a head, or both when they are tied."""

    weight: nn.Parameter

    def __init__(self, context: BuildContext, vocab_size: int) -> None:
        super().__init__()
        self.rows = context.tp.split_evenly(vocab_size)
        spec = ParameterSpec((self.rows, context.hidden_size), Init(std=context.init_std))
        declare(self, "weight", spec)


class LmHead(TokenMatrix):
    def forward(self, read: Callable[..., Tensor], *states: Tensor) -> Tensor:
        """`read` uses the weight, which FSDP gathers for the length of this call."""
        return read(*states)


class TokenEmbedding(TokenMatrix):
    def __init__(self, context: BuildContext, vocab_size: int, padding_id: int | None) -> None:
        super().__init__(context, vocab_size)
        self.tp = context.tp
        # As in transformers, looking up the padding token gives its row no gradient.
        has_padding = padding_id is not None and self.rows.start <= padding_id < self.rows.stop
        self.padding_row = (padding_id or 0) - self.rows.start if has_padding else None

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.group.size == 1:
            return embed(tokens, self.weight, self.padding_row)
        is_here = (tokens >= self.rows.start) & (tokens < self.rows.stop)
        found = embed((tokens - self.rows.start) * is_here, self.weight, self.padding_row)
        return self.tp.leave(found * is_here[:, None])


class PositionEmbedding(nn.Module):
    weight: nn.Parameter

    def __init__(self, context: BuildContext, positions: int) -> None:
        super().__init__()
        self.tp = context.tp
        axes, init = (positions, context.hidden_size), Init(std=context.init_std)
        declare(self, "weight", ParameterSpec(axes, init, self.tp.sequence_parallel))

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(self.tp.own_tokens(positions), self.weight)
