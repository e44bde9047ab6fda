"""Sums each token's rows, which its experts have returned. Autograd must be off.

Gathering, unlike scattering, sums in a fixed order.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.kernels.compiling import TRIAL_TOKENS, compiled_kernel, run_compiled
from plait.kernels.table import Kernel, Operation, Target

# The [tokens, top_k] places of each token's rows, and the [rows, hidden] rows, to [tokens, hidden].
Combine = Callable[[Tensor, Tensor], Tensor]


def _sum_rows(places: Tensor, rows: Tensor) -> Tensor:
    # Written out, the sum compiles to one pointwise kernel instead of a strided reduction.
    total = rows[places[:, 0]].float()
    for column in range(1, places.shape[1]):
        total = total + rows[places[:, column]]
    return total.to(rows.dtype)


@torch.no_grad()
def _trial(combine: Combine, target: Target, top_k: int, hidden: int) -> list[Tensor]:
    (rows,) = target.random((TRIAL_TOKENS * top_k, hidden))
    places = torch.arange(len(rows), device=target.device).view(top_k, -1).t().contiguous()
    return [combine(places, rows)]


COMBINE: Operation[Combine] = Operation(
    "experts' sum",
    fast=(compiled_kernel(partial(run_compiled, _sum_rows)),),
    twin=Kernel("plain", partial(F.embedding_bag, mode="sum")),
    trial=_trial,
)
