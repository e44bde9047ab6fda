"""One decoder layer, and the MTP head that is built around one."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.dropout import Dropout, hidden_dropout
from plait.models.layers.linear import CopiedLinear
from plait.models.layers.recompute import forgettable
from plait.models.layers.sublayer import Sublayer
from plait.models.spec import ModelSpec


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, context: BuildContext, recompute: bool) -> None:
        super().__init__()
        self.options, self.recompute = context.options, recompute
        self.residual_scale, self._is_last = spec.residual_scale, index == len(spec.layers) - 1
        self._overlaps = context.options.overlaps_tp and context.tp.group.size > 1
        layer, partial = spec.layer(index), context.tp.sequence_parallel
        self.mixer_norm = spec.norm.build(spec.hidden_size, partial_gradient=partial)
        self.mixer = layer.mixer.build(context, index)
        self.mixer_dropout = hidden_dropout(context, "mixer", index)
        self.mlp_norm = spec.norm.build(spec.hidden_size, partial_gradient=partial)
        self.mlp = layer.mlp.build(context, index)
        self.mlp_dropout = hidden_dropout(context, "mlp", index)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, x, stream, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, stream)

    def _run(self, x: Tensor, stream: Stream) -> Tensor:
        stream = replace(stream, subset=stream.batch.distinct)
        x = self._add(x, self.mixer_norm, self.mixer, self.mixer_dropout, stream)
        if self._is_last:
            stream = replace(stream, subset=stream.batch.read)
        return self._add(x, self.mlp_norm, self.mlp, self.mlp_dropout, stream)

    def _add(
        self, x: Tensor, norm: nn.Module, sublayer: Sublayer, dropout: Dropout, stream: Stream
    ) -> Tensor:
        if self._overlaps and sublayer.enters_at_once and x.requires_grad:
            stream = replace(stream, overlapped=[])

        def prepare(x: Tensor) -> Tensor:
            return sublayer.enter(norm(x), stream)

        with forgettable(self.options.recompute_activations, prepare, x) as entered:
            update = sublayer(entered, stream)
        return torch.add(x, dropout(update, stream), alpha=self.residual_scale)


class MtpHead(nn.Module):
    """From the states that predict a token, and its embedding, to those that predict the next."""

    def __init__(self, spec: ModelSpec, index: int, context: BuildContext, recompute: bool) -> None:
        super().__init__()
        size, partial = spec.hidden_size, context.tp.sequence_parallel
        self.embedding_norm = spec.norm.build(size, partial_gradient=partial)
        self.hidden_norm = spec.norm.build(size, partial_gradient=partial)
        self.projection = CopiedLinear(context, 2 * size, size, partial=partial)
        self.block = Block(spec, index, context, recompute)
        self.norm = spec.norm.build(size, partial_gradient=partial)

    def forward(self, states: Tensor, embeddings: Tensor, stream: Stream) -> Tensor:
        joined = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(states)], dim=-1)
        return self.norm(self.block(self.projection(joined, stream), stream))
