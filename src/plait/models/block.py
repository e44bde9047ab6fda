"""One decoder layer, and the MTP head that is built around one."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.dropout import hidden_dropout
from plait.models.layers.linear import CopiedLinear
from plait.models.layers.norm import Norm
from plait.models.layers.recompute import forgetting
from plait.models.layers.sublayer import Sublayer
from plait.models.spec import ModelSpec


def residual_norm(spec: ModelSpec, context: BuildContext) -> Norm:
    return spec.norm.build(
        spec.hidden_size,
        partial_gradient=context.tp.sequence_parallel,
        kernels=context.kernels,
        update_scale=spec.residual_scale,
    )


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, index: int, context: BuildContext, recompute: bool) -> None:
        super().__init__()
        self.options, self.recompute = context.options, recompute
        self.residual_scale, self._is_last = spec.residual_scale, index == len(spec.layers) - 1
        self._overlaps = context.options.overlaps_tp and context.tp.group.size > 1
        layer = spec.layer(index)
        self.mixer_norm = residual_norm(spec, context)
        self.mixer = layer.mixer.build(context, index)
        self.mixer_dropout = hidden_dropout(context, "mixer", index)
        self.mlp_norm = residual_norm(spec, context)
        self.mlp = layer.mlp.build(context, index)
        self.mlp_dropout = hidden_dropout(context, "mlp", index)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, x, stream, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, stream)

    def _run(self, x: Tensor, stream: Stream) -> Tensor:
        stream = replace(stream, subset=stream.batch.distinct)
        x, update = self._step(x, None, self.mixer_norm, self.mixer, stream)
        update = self.mixer_dropout(update, stream)
        if self._is_last:
            stream = replace(stream, subset=stream.batch.read)
        x, update = self._step(x, update, self.mlp_norm, self.mlp, stream)
        return torch.add(x, self.mlp_dropout(update, stream), alpha=self.residual_scale)

    def _step(
        self, x: Tensor, update: Tensor | None, norm: Norm, sublayer: Sublayer, stream: Stream
    ) -> tuple[Tensor, Tensor]:
        """Add the last sublayer's update to `x`. Return the sum, and this sublayer's update."""
        x, normed = norm.after_sum(x, update)
        if self._overlaps and sublayer.enters_at_once and x.requires_grad:
            stream = replace(stream, overlapped=[])
        entered = sublayer.enter(normed, stream)
        recomputes = self.options.recompute_activations
        with forgetting(recomputes, (entered, lambda: sublayer.enter(norm(x), stream))):
            return x, sublayer(entered, stream)


class MtpHead(nn.Module):
    """From the states that predict a token, and its embedding, to those that predict the next."""

    def __init__(self, spec: ModelSpec, index: int, context: BuildContext, recompute: bool) -> None:
        super().__init__()
        size, partial = spec.hidden_size, context.tp.sequence_parallel
        self.embedding_norm = residual_norm(spec, context)
        self.hidden_norm = residual_norm(spec, context)
        self.projection = CopiedLinear(context, 2 * size, size, partial=partial)
        self.block = Block(spec, index, context, recompute)
        self.norm = residual_norm(spec, context)

    def forward(self, states: Tensor, embeddings: Tensor, stream: Stream) -> Tensor:
        joined = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(states)], dim=-1)
        return self.norm(self.block(self.projection(joined, stream), stream))
