"""Linear layers whose rows or columns are split among TP ranks."""

from torch import Tensor, nn

from plait.kernels.matmul import linear
from plait.models.layers.context import BuildContext, Stream
from plait.parallel.sharding import Init, ParameterSpec, Split, declare


class Linear(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(self, weight: ParameterSpec, bias: ParameterSpec | None) -> None:
        super().__init__()
        self.axes = weight.axes
        self.lora: nn.Module | None = None
        declare(self, "weight", weight)
        if bias is None:
            self.register_parameter("bias", None)
        else:
            declare(self, "bias", bias)

    def _project(self, x: Tensor, bias: Tensor | None, stream: Stream) -> Tensor:
        output = linear(x, self.weight, bias, stream.postponed)
        return output if self.lora is None else self.lora(x, output, stream)


class ColumnLinear(Linear):
    """Computes this rank's outputs. Its input has been through `TensorParallel.enter`."""

    def __init__(self, context: BuildContext, outputs: Split, *, bias: bool) -> None:
        weight = ParameterSpec((outputs, context.hidden_size), Init(std=context.init_std), True)
        super().__init__(weight, ParameterSpec((outputs,), Init(), True) if bias else None)

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        return self._project(x, self.bias, stream)


class RowLinear(Linear):
    """Reads this rank's inputs, and sums over the ranks into the residual stream."""

    def __init__(self, context: BuildContext, inputs: Split, *, bias: bool) -> None:
        size, tp = context.hidden_size, context.tp
        weight = ParameterSpec((size, inputs), Init(std=context.output_init_std))
        super().__init__(
            weight, ParameterSpec((size,), Init(), tp.sequence_parallel) if bias else None
        )
        self.tp = tp

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        output = self.tp.leave(self._project(x, None, stream))
        return output if self.bias is None else output + self.bias
