"""What a layer is given when it is built, and with each micro-batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from plait.batch import Microbatch, Stat, Subset
from plait.kernels.attention import Documents
from plait.kernels.fp8 import FP8_MATMULS
from plait.kernels.matmul import MATMULS, Matmuls
from plait.kernels.projection import Postponed
from plait.kernels.table import KernelTable
from plait.parallel.collectives import Group, unchanged, with_backward
from plait.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class TrainingOptions:
    attention_dropout: float = 0.0
    hidden_dropout: float = 0.0
    recompute_activations: bool = False
    recompute_layers: int = 0  # the first so many of each stage
    recompute_vision: bool = False
    overlaps_tp: bool = False
    # Coefficients of the losses that layers add themselves, by log field. None is 0.
    layer_losses: Mapping[str, float] = field(default_factory=dict)
    indexer_loss_is_sparse: bool = False
    expert_bias_rate: float = 0.0
    records_routes: bool = False  # each step replays the routes of a pass without gradients
    mtp_detaches_embeddings: bool = False
    mtp_detaches_model: bool = False


@dataclass(frozen=True)
class BuildContext:
    hidden_size: int
    init_std: float
    output_init_std: float  # of the matrices that write to the residual stream
    tp: TensorParallel
    cp: Group
    ep: Group
    options: TrainingOptions
    kernels: KernelTable
    rotated_pairs: int  # of each head's channels

    @property
    def matmuls(self) -> Matmuls:
        return self.kernels.choose(MATMULS)

    @property
    def dense_matmuls(self) -> Matmuls:
        """For the large matrices of attention and dense MLPs, which may run in FP8."""
        if (fp8_format := self.kernels.target.fp8_format) is None:
            return self.matmuls
        return self.kernels.choose(FP8_MATMULS)(self.matmuls, fp8_format == "hybrid")


@dataclass(frozen=True)
class Step:
    """What a layer must know of the whole training step to weigh a loss of its own."""

    loss_scale: float
    tokens: tuple[int, ...]  # without filler, for the model and each MTP depth
    microbatches: int  # that are not empty, over all DP ranks
    expert_shares: Tensor | None = None  # [layers, experts] of the whole step's choices


# Tensors of the tokens so far, by attention layer, while generating.
KeyValueCache = dict[int, tuple[Tensor, ...]]


class Pass:
    """One stage's run over one micro-batch. It is no dataclass, because FSDP copies those.

    Findings are collected as soon as the forward pass ends, so recomputation never adds to them.
    """

    def __init__(
        self,
        step: Step | None = None,
        postponed: Postponed | None = None,
        cache: KeyValueCache | None = None,
        uses_adapter: bool = True,
    ) -> None:
        self.uses_adapter = uses_adapter
        self.step, self.postponed, self.cache = step, postponed, cache
        self.losses: list[tuple[str, Stat]] = []
        # By layer: [as routed or by plain top-k, expert].
        self.expert_counts: dict[int, Tensor] = {}
        self.routes: dict[int, Tensor] = {}  # by layer


@dataclass(frozen=True)
class Stream:
    batch: Microbatch
    documents: Documents
    rotation: tuple[Tensor, Tensor] | None  # cos and sin, [tokens, 1, rotated channels / 2]
    run: Pass
    depth: int = 0  # of MTP
    mtp_layer: int | None = None  # a depth's number among the layers, even if it shares weights
    overlapped: Postponed | None = None  # work for while the sublayer's input gradient is summed
    subset: Subset | None = None  # the tokens that the sublayer's products run on

    def add_loss(self, to: Tensor, name: str, stat: Stat, coefficient: float) -> Tensor:
        """`to`, whose backward pass now also minimises `stat.total`, on whatever stage."""
        assert self.run.step is not None
        self.run.losses.append((name, Stat(stat.total.detach(), stat.weight)))
        if not stat.total.requires_grad:
            return to
        scale = coefficient * self.run.step.loss_scale
        zero = with_backward(
            stat.total, torch.zeros_like, lambda grad: torch.full_like(grad, scale)
        )
        return to + zero.to(to.dtype)


def without_gradient(x: Tensor) -> Tensor:
    """Like `detach`, but what lies behind gets zeros, which other ranks may be waiting for."""
    return with_backward(x, unchanged, torch.zeros_like)
