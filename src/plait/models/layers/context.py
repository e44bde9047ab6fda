"""What a layer is given when it is built, and with each micro-batch."""

from dataclasses import dataclass

from torch import Tensor

from plait.kernels.attention import Documents
from plait.kernels.matmul import Postponed
from plait.parallel.collectives import Group
from plait.parallel.tensor import TensorParallel


@dataclass(frozen=True)
class BuildContext:
    hidden_size: int
    init_std: float
    output_init_std: float  # of the matrices that write to the residual stream
    tp: TensorParallel
    cp: Group
    attention_dropout: float = 0.0
    recompute_activations: bool = False


# Keys and values of the tokens so far, by attention layer, while generating.
KeyValueCache = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Stream:
    documents: Documents
    rotation: tuple[Tensor, Tensor] | None  # cos and sin, [tokens, 1, head_dim / 2]
    dropout_seed: int = 0
    postponed: Postponed | None = None
    cache: KeyValueCache | None = None
