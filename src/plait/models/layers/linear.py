"""Linear layers, by how ranks divide them. Any of them can carry a LoRA adapter."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from plait.kernels.grouped import split_experts
from plait.kernels.matmul import Matmuls
from plait.kernels.projection import Matrix, Options, Postponed, project
from plait.models.layers.context import BuildContext, Stream
from plait.parallel.sharding import Init, ParameterSpec, Split, declare
from plait.parallel.subsets import spread

if TYPE_CHECKING:
    from plait.models.lora import Lora


class Linear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    matmuls = base_matmuls = Matmuls()  # See `projection.Options`.

    def __init__(self, weight: ParameterSpec, bias: ParameterSpec | None = None) -> None:
        super().__init__()
        self.spec = weight
        self.lora: Lora | None = None
        declare(self, "weight", weight)
        if bias is None:
            self.register_parameter("bias", None)
        else:
            declare(self, "bias", bias)

    def project(self, x: Tensor, stream: Stream) -> Tensor:
        return _project([self], x, stream)[0]


def _project(
    layers: Sequence[Linear],
    x: Tensor,
    stream: Stream,
    queue: Postponed | None = None,
    *,
    with_bias: bool = True,
) -> list[Tensor]:
    adapters = [layer.lora if stream.run.uses_adapter else None for layer in layers]
    matrices, scale = [], 1.0
    for layer, lora in zip(layers, adapters, strict=True):
        matrices.append(Matrix(layer.weight, layer.bias if with_bias else None))
        if lora is not None and not lora.drops:
            matrices[-1], scale = matrices[-1]._replace(a=lora.shared_a, b=lora.b), lora.scale
    postponed = queue if stream.run.postponed is None else stream.run.postponed
    options = Options(layers[0].matmuls, layers[0].base_matmuls, scale, postponed)
    outputs = project(x, matrices, options)
    return [
        lora(x, output, stream) if lora is not None and lora.drops else output
        for lora, output in zip(adapters, outputs, strict=True)
    ]


class ColumnLinear(Linear):
    """Computes this TP rank's outputs. Its input has been through `TensorParallel.enter`."""

    def __init__(
        self,
        context: BuildContext,
        outputs: Split,
        *,
        inputs: int | None = None,
        bias: bool = False,
    ) -> None:
        axes, init = (outputs, inputs or context.hidden_size), Init(std=context.init_std)
        super().__init__(
            ParameterSpec(axes, init, partial_gradient=True),
            ParameterSpec((outputs,), Init(), partial_gradient=True) if bias else None,
        )
        self.matmuls, self.base_matmuls = context.matmuls, context.dense_matmuls

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return columns_of([self], x, stream)[0]


def columns_of(layers: Sequence[ColumnLinear], x: Tensor, stream: Stream) -> list[Tensor]:
    """Each layer's output, for less work than calling them in turn."""
    return _project(layers, x, stream, stream.overlapped)


class RowLinear(Linear):
    """Reads this TP rank's inputs of `stream.subset`, and sums into the whole residual stream."""

    def __init__(self, context: BuildContext, inputs: Split, *, bias: bool) -> None:
        size, tp = context.hidden_size, context.tp
        super().__init__(
            ParameterSpec((size, inputs), Init(std=context.output_init_std), partial_gradient=True),
            ParameterSpec((size,), Init(), partial_gradient=tp.sequence_parallel) if bias else None,
        )
        self.tp, self.matmuls, self.base_matmuls = tp, context.matmuls, context.dense_matmuls

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        (output,) = _project([self], x, stream, with_bias=False)
        output = self.tp.leave(spread(output, stream.subset))
        return output if self.bias is None else output + self.bias


class CopiedLinear(Linear):
    """Whole on every TP rank. `partial`: the ranks use it on different tokens or heads."""

    def __init__(
        self,
        context: BuildContext,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        partial: bool = True,
    ) -> None:
        super().__init__(
            ParameterSpec((outputs, inputs), Init(std=context.init_std), partial),
            ParameterSpec((outputs,), Init(), partial) if bias else None,
        )
        self.matmuls = self.base_matmuls = context.matmuls

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self.project(x, stream)


class ExpertMatrices(NamedTuple):
    """Those of one wave of experts."""

    weight: Tensor
    lora: "Lora | None" = None
    factors: tuple[Tensor, ...] = ()  # the adapter's A and B


class ExpertLinear(Linear):
    """One matrix for each of this EP rank's experts."""

    def __init__(self, experts: Split, outputs: int, inputs: int, std: float) -> None:
        super().__init__(ParameterSpec((experts, outputs, inputs), Init(std=std), is_expert=True))

    def in_waves(self, counts: list[int], stream: Stream) -> list[ExpertMatrices]:
        """`counts` has the number of experts in each wave."""
        lora = self.lora if stream.run.uses_adapter else None
        whole = [self.weight] if lora is None else [self.weight, lora.shared_a, lora.b]
        parts = zip(*(split_experts(tensor, counts) for tensor in whole), strict=True)
        return [ExpertMatrices(weight, lora, tuple(factors)) for weight, *factors in parts]
