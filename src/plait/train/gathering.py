"""Results for single documents and tokens, brought from whichever ranks computed them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.batch import Microbatch, Sample
from plait.objectives.objective import Output
from plait.parallel.transfer import to_device
from plait.train.passes import Share

if TYPE_CHECKING:
    from plait.train.engine import Engine


def per_document(
    engine: Engine,
    share: Share,
    read: Callable[[Output, Microbatch], Tensor],
    width: int,
    *,
    with_dropout: bool,
    uses_adapter: bool,
) -> Tensor:
    mesh = engine.mesh
    results = torch.zeros(len(share.examples), width, dtype=torch.float64, device=mesh.device)

    def visit(batch: Microbatch, output: Output) -> None:
        assert batch.numbers is not None
        values = read(output, batch)
        if mesh.tp.rank == mesh.cp.rank == 0:
            results.index_copy_(0, batch.numbers, values.double())

    engine.visit(share, visit, with_dropout=with_dropout, uses_adapter=uses_adapter)
    return mesh.everyone.sum_(results)


def log_probs(engine: Engine, samples: Sequence[Sample]) -> list[Tensor]:
    mesh, lengths = engine.mesh, [len(example) for sample in samples for example in sample]
    starts = to_device([0, *accumulate(lengths)], mesh.device)
    results = torch.zeros(sum(lengths), device=mesh.device)

    def visit(batch: Microbatch, output: Output) -> None:
        assert batch.numbers is not None
        values = output.log_probs()
        if mesh.tp.rank == 0:
            numbers = batch.numbers[batch.documents[batch.supervised]]
            results[starts[numbers] + batch.positions[batch.supervised]] = values

    engine.visit(samples, visit)
    # Position i predicts token i + 1.
    return [F.pad(row[:-1], (1, 0)) for row in mesh.everyone.sum_(results).cpu().split(lengths)]
