"""The decoder: one pipeline stage's worth, which on one stage is the whole model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait.batch import Microbatch
from plait.kernels.attention import Documents
from plait.kernels.matmul import Postponed
from plait.models.layers.context import BuildContext, KeyValueCache, Stream
from plait.models.layers.dropout import Dropout
from plait.models.layers.recompute import forgettable
from plait.models.layers.rotary import Rotary
from plait.models.layers.vocabulary import PositionEmbedding, Readout, TokenMatrix
from plait.models.spec import ModelSpec
from plait.parallel.mesh import Mesh
from plait.parallel.stages import Stage
from plait.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class TrainingOptions:
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    recompute_activations: bool = False
    recompute_layers: int = 0  # the first so many of each stage


def _hidden_dropout(options: TrainingOptions, tp: TensorParallel, *place: int | str) -> Dropout:
    return Dropout(options.hidden_dropout, *place, tp.group.rank if tp.sequence_parallel else 0)


class Block(nn.Module):
    def __init__(
        self,
        spec: ModelSpec,
        index: int,
        context: BuildContext,
        options: TrainingOptions,
        recompute: bool,
    ) -> None:
        super().__init__()
        self.context, self.recompute, self.residual_scale = context, recompute, spec.residual_scale
        partial = context.tp.sequence_parallel
        self.mixer_norm = spec.norm.build(spec.hidden_size, partial_gradient=partial)
        self.mixer = spec.layers[index].mixer.build(context, index)
        self.mixer_dropout = _hidden_dropout(options, context.tp, "mixer", index)
        self.mlp_norm = spec.norm.build(spec.hidden_size, partial_gradient=partial)
        self.mlp = spec.layers[index].mlp.build(context, index)
        self.mlp_dropout = _hidden_dropout(options, context.tp, "mlp", index)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, x, stream, use_reentrant=False, preserve_rng_state=False)
        return self._run(x, stream)

    def _run(self, x: Tensor, stream: Stream) -> Tensor:
        x = self._add(x, self.mixer_norm, self.mixer, self.mixer_dropout, stream)
        return self._add(x, self.mlp_norm, self.mlp, self.mlp_dropout, stream)

    def _add(
        self, x: Tensor, norm: nn.Module, sublayer: nn.Module, dropout: Dropout, stream: Stream
    ) -> Tensor:
        def prepare(x: Tensor) -> Tensor:
            return self.context.tp.enter(norm(x))

        with forgettable(self.context.recompute_activations, prepare, x) as entered:
            update = sublayer(entered, stream)
        return torch.add(x, dropout(update, stream), alpha=self.residual_scale)


class Decoder(nn.Module):
    """Built on the meta device. Parameters have the same names on every layout."""

    def __init__(self, spec: ModelSpec, stage: Stage, mesh: Mesh, options: TrainingOptions) -> None:
        super().__init__()
        self.spec, self.stage = spec, stage
        self.tp = TensorParallel(mesh.tp, mesh.layout.sequence_parallel and mesh.tp.size > 1)
        self.rotary = None if spec.rotary is None else Rotary(spec.rotary)
        context = BuildContext(
            spec.hidden_size,
            spec.init_std,
            spec.output_init_std,
            self.tp,
            mesh.cp,
            options.attention_dropout,
            options.recompute_activations,
        )
        # With tied weights, a last stage holds its own copy of the embedding.
        if stage.is_first or (stage.is_last and spec.tied):
            self.embedding = TokenMatrix(context, spec.vocab_size, spec.padding_id)
        if stage.is_first:
            self.dropout = _hidden_dropout(options, self.tp, "embedding")
            if spec.rotary is None:
                self.positions = PositionEmbedding(context, spec.max_positions)
        self.layers = nn.ModuleDict(
            {
                str(index): Block(spec, index, context, options, place < options.recompute_layers)
                for place, index in enumerate(stage.layers)
            }
        )
        if stage.is_last:
            partial = self.tp.sequence_parallel
            self.norm = spec.norm.build(spec.hidden_size, partial_gradient=partial)
            if not spec.tied:
                self.head = TokenMatrix(context, spec.vocab_size, None)

    def forward(
        self,
        payload: Tensor | None,
        batch: Microbatch,
        finish: Callable[[Readout], Tensor],
        postponed: Postponed | None = None,
        cache: KeyValueCache | None = None,
    ) -> Tensor:
        """The next stage's payload, [tokens, hidden], or on the last stage what `finish` makes.

        `finish` runs in here because FSDP keeps the head gathered only that long.
        """
        with torch.set_grad_enabled(self.training and torch.is_grad_enabled()):
            dtype = self.embedding.weight.dtype if payload is None else payload.dtype
            stream = Stream(
                Documents(batch.lengths, batch.tokens.device),
                None if self.rotary is None else self.rotary(batch, dtype),
                batch.dropout_seed,
                postponed,
                cache,
            )
            x = self._embed(batch, stream) if payload is None else payload
            for block in self.layers.values():
                x = block(x, stream)
            if not self.stage.is_last:
                return x
            head = self.embedding if self.spec.tied else self.head
            return finish(Readout(self.tp.enter(self.norm(x)), head, self.spec.logit_scale))

    def _embed(self, batch: Microbatch, stream: Stream) -> Tensor:
        x = self.embedding(batch.tokens)
        if self.spec.embedding_scale != 1:
            x = x * self.spec.embedding_scale
        if self.spec.rotary is None:
            x = x + self.positions(batch.positions)
        return self.dropout(x, stream)
