"""The decoder: one pipeline stage's worth, which on one stage is the whole model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plait.batch import Microbatch
from plait.kernels.attention import Documents
from plait.kernels.table import KernelTable
from plait.models.block import Block, MtpHead, residual_norm
from plait.models.layers.context import (
    BuildContext,
    Pass,
    Stream,
    TrainingOptions,
    without_gradient,
)
from plait.models.layers.dropout import hidden_dropout
from plait.models.layers.rotary import Rotary
from plait.models.layers.vocabulary import LmHead, PositionEmbedding, TokenEmbedding
from plait.models.readout import Readout, ScoreHead, loss_options
from plait.models.spec import ModelSpec
from plait.models.vision.encoder import VisionEncoder
from plait.parallel.mesh import Mesh
from plait.parallel.stages import Stage
from plait.parallel.tensor import TensorParallel


class Decoder(nn.Module):
    """Built on the meta device. Parameters have the same names on every layout."""

    def __init__(
        self,
        spec: ModelSpec,
        stage: Stage,
        mesh: Mesh,
        options: TrainingOptions,
        kernels: KernelTable,
    ) -> None:
        super().__init__()
        self.spec, self.stage, self.options = spec, stage, options
        self.tp = TensorParallel(mesh.tp, mesh.layout.sequence_parallel and mesh.tp.size > 1)
        self.rotary = None if spec.rotary is None else Rotary(spec.rotary)
        self.context = context = BuildContext(
            spec.hidden_size,
            spec.init_std,
            spec.output_init_std,
            self.tp,
            mesh.cp,
            mesh.ep,
            options,
            kernels,
            len(spec.rotary.frequencies(1)[0]) if spec.rotary else 0,
        )
        if stage.is_first or (stage.is_last and spec.embeds_at_both_ends):
            self.embedding = TokenEmbedding(context, spec.vocab_size, spec.padding_id)
        if stage.is_first:
            self.dropout = hidden_dropout(context, "embedding")
            if spec.rotary is None:
                self.positions = PositionEmbedding(context, spec.max_positions)
            if spec.vision is not None:
                self.vision = VisionEncoder(spec.vision, context)
        self.layers = nn.ModuleDict(
            {
                str(index): Block(spec, index, context, place < options.recompute_layers)
                for place, index in enumerate(stage.layers)
            }
        )
        if not stage.is_last:
            return
        self.norm = residual_norm(spec, context)
        if spec.head == "scores":
            self.score = ScoreHead(context, spec.scores)
        elif spec.head == "tokens" and not spec.tied:
            self.head = LmHead(context, spec.vocab_size)
        self._loss = None
        if spec.head == "tokens":
            self._loss = loss_options(self.embedding if spec.tied else self.head, context)
        recompute = options.recompute_layers >= len(stage.layers) and options.recompute_layers > 0
        self.mtp = nn.ModuleList(
            MtpHead(spec, len(spec.layers) + head, context, recompute)
            for head in range(spec.mtp_heads)
        )

    def forward(
        self,
        payload: Tensor | None,
        batch: Microbatch,
        finish: Callable[[Readout], Tensor],
        run: Pass | None = None,
    ) -> Tensor:
        """The next stage's payload, [tokens, width], or on the last stage what `finish` makes.

        `finish` runs in here because FSDP keeps the head gathered only that long.
        """
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            dtype = self.embedding.weight.dtype if payload is None else payload.dtype
            stream = self._stream(batch, dtype, run or Pass())
            x, *features = self._embed(stream) if payload is None else self._unpack(payload)
            deepstack = self.spec.vision.deepstack if self.spec.vision else 0
            for index, block in zip(self.stage.layers, self.layers.values(), strict=True):
                x = block(x, stream)
                if features and index < deepstack:
                    x = x + features.pop(0)
            if not self.stage.is_last:
                return self._pack(x, features)
            states = self.norm(x)
            depths = states, *self._look_ahead(states, features, stream)

            def read(*depths: Tensor) -> Tensor:
                return finish(self._readout(depths, batch))

            return self.head(read, *depths) if hasattr(self, "head") else read(*depths)

    def _stream(self, batch: Microbatch, dtype: torch.dtype, run: Pass) -> Stream:
        rotation = None if self.rotary is None else self.rotary(batch, dtype)
        return Stream(batch, Documents(batch.lengths, batch.tokens.device), rotation, run)

    def _embed(self, stream: Stream) -> list[Tensor]:
        """The first states, and any visual features that later layers and MTP depths need."""
        x = self.embedding(stream.batch.tokens)
        if self.spec.embedding_scale != 1:
            x = x * self.spec.embedding_scale
        if self.spec.rotary is None:
            x = x + self.positions(stream.batch.positions)
        features: list[Tensor] = []
        if self.spec.vision is not None and (encoded := self.vision(stream, x.dtype)):
            x, features = self._merge(x, encoded[0], stream.batch), encoded[1:]
        return [self.dropout(x, stream), *features]

    def _merge(self, embeddings: Tensor, features: Tensor, batch: Microbatch) -> Tensor:
        if batch.feature_rows is not None:
            embeddings = embeddings * (self.tp.own_tokens(batch.feature_rows) == 0)[:, None]
        return embeddings + features

    def _pack(self, x: Tensor, features: Sequence[Tensor]) -> Tensor:
        if features:
            return torch.cat([x, *features], dim=1)
        spare = self.spec.payload_width(self.stage.layers.stop) - x.shape[1]
        return F.pad(x, (0, spare)) if spare else x

    def _unpack(self, payload: Tensor) -> list[Tensor]:
        return [part.contiguous() for part in payload.split(self.spec.hidden_size, dim=1)]

    def _readout(self, depths: Sequence[Tensor], batch: Microbatch) -> Readout:
        """`depths` are the model's final states, and then those of each MTP depth."""
        head = self.embedding if self.spec.tied else getattr(self, "head", None)
        shared = getattr(self, "score", head), self.context, self.spec.logit_scale, self._loss
        own, *ahead = (
            Readout(self.tp.enter(states), shifted, *shared)
            for states, shifted in zip(depths, (batch, *batch.ahead), strict=True)
        )
        trains_head = not self.options.mtp_detaches_model
        return replace(own, ahead=tuple(replace(r, trains_head=trains_head) for r in ahead))

    def _look_ahead(
        self, states: Tensor, features: Sequence[Tensor], stream: Stream
    ) -> Iterator[Tensor]:
        """Each MTP depth in turn. Its tokens were shifted within each document before sharding."""
        spec, detached = self.spec, self.options.mtp_detaches_model
        states = states.detach() if detached else states
        for depth, batch in enumerate(stream.batch.ahead, 1):
            embeddings = self.embedding(batch.tokens)
            if features:
                embeddings = self._merge(embeddings, features[depth - 1 - spec.mtp_depth], batch)
            if detached or self.options.mtp_detaches_embeddings:
                embeddings = without_gradient(embeddings)
            shifted = self._stream(batch, states.dtype, stream.run)
            shifted = replace(shifted, depth=depth, mtp_layer=len(spec.layers) + depth - 1)
            states = self.mtp[min(depth, spec.mtp_heads) - 1](states, embeddings, shifted)
            yield states
