"""Linear layers, by how ranks divide them. Any of them can carry a LoRA adapter."""

from torch import Tensor, nn

from plait.kernels.fp8 import Fp8Products
from plait.kernels.grouped import Groups, grouped_linear
from plait.kernels.matmul import Postponed, linear
from plait.models.layers.context import BuildContext, Stream
from plait.parallel.sharding import Init, ParameterSpec, Split, declare


class Linear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None
    fp8: Fp8Products | None = None

    def __init__(self, weight: ParameterSpec, bias: ParameterSpec | None = None) -> None:
        super().__init__()
        self.spec = weight
        self.lora: nn.Module | None = None
        declare(self, "weight", weight)
        if bias is None:
            self.register_parameter("bias", None)
        else:
            declare(self, "bias", bias)

    def _project(
        self, x: Tensor, bias: Tensor | None, stream: Stream, queue: Postponed | None = None
    ) -> Tensor:
        postponed = queue if stream.run.postponed is None else stream.run.postponed
        output = linear(x, self.weight, bias, postponed, self.fp8)
        return output if self.lora is None else self.lora(x, output, stream)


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
        self.fp8 = context.options.fp8

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self._project(x, self.bias, stream, stream.overlapped)


class RowLinear(Linear):
    """Reads this TP rank's inputs, and sums over the ranks into the residual stream."""

    def __init__(self, context: BuildContext, inputs: Split, *, bias: bool) -> None:
        size, tp = context.hidden_size, context.tp
        super().__init__(
            ParameterSpec((size, inputs), Init(std=context.output_init_std), partial_gradient=True),
            ParameterSpec((size,), Init(), partial_gradient=tp.sequence_parallel) if bias else None,
        )
        self.tp, self.fp8 = tp, context.options.fp8

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        output = self.tp.leave(self._project(x, None, stream))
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

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self._project(x, self.bias, stream)


class ExpertLinear(Linear):
    """One matrix for each of this EP rank's experts."""

    def __init__(self, experts: Split, outputs: int, inputs: int, std: float) -> None:
        super().__init__(ParameterSpec((experts, outputs, inputs), Init(std=std), is_expert=True))

    def forward(self, rows: Tensor, groups: Groups, stream: Stream) -> Tensor:
        output = grouped_linear(rows, self.weight, groups)
        return output if self.lora is None else self.lora(rows, output, stream, groups)
