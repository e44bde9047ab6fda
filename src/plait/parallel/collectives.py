"""Every collective on activations, gradients and metrics goes through this module.

gloo gives silently wrong results on tensors that are not contiguous, so that is enforced here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Newer torch has renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


# Calls to make, and to take off the list, while a collective is under way.
Work = list[Callable[[], None]]


@dataclass(frozen=True)
class Group:
    """Some ranks, as one of them sees them. The default is this rank alone.

    The methods work on the first axis and are not differentiable: see `with_backward`.
    """

    size: int = 1
    rank: int = 0
    handle: dist.ProcessGroup | None = None

    def sum_(self, tensor: Tensor, meanwhile: Work | None = None) -> Tensor:
        """Sum over the ranks in place."""
        _require_contiguous(tensor)
        if self.size > 1:
            _finish(dist.all_reduce(tensor, group=self.handle, async_op=bool(meanwhile)), meanwhile)
        return tensor

    def sum(self, tensor: Tensor, meanwhile: Work | None = None) -> Tensor:
        return self.sum_(tensor.clone(memory_format=torch.contiguous_format), meanwhile)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined in rank order."""
        if self.size == 1:
            return tensor
        output = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        _all_gather(output, tensor.contiguous(), group=self.handle)
        return output

    def sum_scatter(self, tensor: Tensor, meanwhile: Work | None = None) -> Tensor:
        """This rank's equal part of the sum."""
        if self.size == 1:
            return tensor
        output = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        parts = tensor.contiguous()
        _finish(
            _reduce_scatter(output, parts, group=self.handle, async_op=bool(meanwhile)), meanwhile
        )
        return output

    def exchange(self, tensor: Tensor) -> Tensor:
        """Send equal part i to rank i; the parts received come in rank order."""
        if self.size == 1:
            return tensor
        output = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        dist.all_to_all_single(output, tensor.contiguous(), group=self.handle)
        return output

    def exchange_uneven(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Like `exchange`, with so many rows to and from each rank."""
        output = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(output, tensor.contiguous(), received, sent, group=self.handle)
        return output

    def start_exchange(
        self, tensor: Tensor, sent: list[int], output: Tensor, received: list[int]
    ) -> Any:
        """Start `exchange_uneven` into `output`, which is ready after the result's `wait()`."""
        _require_contiguous(tensor)
        _require_contiguous(output)
        return dist.all_to_all_single(output, tensor, received, sent, self.handle, async_op=True)

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        _require_contiguous(tensor)
        if self.size > 1:
            dist.broadcast(tensor, group=self.handle, group_src=source)
        return tensor


def _finish(request: Any, meanwhile: Work | None) -> None:
    while meanwhile:
        meanwhile.pop()()
    if request is not None:
        request.wait()


def _require_contiguous(tensor: Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError("an in-place collective needs a contiguous tensor")


Operation = Callable[[Tensor], Tensor]


def unchanged(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


def with_backward(tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
    """Apply `forward`, and `backward` to its gradient."""
    return _WithBackward.apply(tensor, forward, backward)


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Operation, backward: Operation) -> Tensor:
        ctx.operation = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.operation(grad), None, None
