"""Results for single documents and tokens, brought from whichever ranks computed them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from plait.batch import Example, Microbatch, Sample
from plait.objectives.objective import Output

if TYPE_CHECKING:
    from plait.train.engine import Engine


def _numbered(samples: Sequence[Sample]) -> tuple[list[Sample], list[Example], dict[int, int]]:
    """Copies, so that each is one object, and its number can be found from its micro-batch."""
    copies = [tuple(replace(example) for example in sample) for sample in samples]
    examples = [example for sample in copies for example in sample]
    return copies, examples, {id(example): number for number, example in enumerate(examples)}


def per_document(
    engine: Engine,
    samples: Sequence[Sample],
    read: Callable[[Output, Microbatch], Tensor],
    width: int,
    *,
    with_dropout: bool,
    uses_adapter: bool,
) -> Tensor:
    mesh, (samples, examples, numbers) = engine.mesh, _numbered(samples)
    results = torch.zeros(len(examples), width, dtype=torch.float64, device=mesh.device)

    def visit(batch: Microbatch, output: Output) -> None:
        values = read(output, batch)
        if mesh.tp.rank == mesh.cp.rank == 0 and batch.examples:
            results[[numbers[id(example)] for example in batch.examples]] = values.double()

    engine.visit(samples, visit, with_dropout=with_dropout, uses_adapter=uses_adapter)
    return mesh.everyone.sum_(results)


def log_probs(engine: Engine, samples: Sequence[Sample]) -> list[Tensor]:
    mesh, (samples, examples, numbers) = engine.mesh, _numbered(samples)
    lengths = [len(example) for example in examples]
    starts = [0, *accumulate(lengths)]
    results = torch.zeros(starts[-1], device=mesh.device)

    def visit(batch: Microbatch, output: Output) -> None:
        values = output.log_probs()
        if mesh.tp.rank == 0 and batch.examples:
            spans = [starts[numbers[id(e)]] + np.arange(len(e)) for e in batch.examples]
            places = torch.from_numpy(np.concatenate(spans)).to(mesh.device)
            results[places[batch.target_places()]] = values

    engine.visit(samples, visit)
    # Position i predicts token i + 1.
    return [F.pad(row[:-1], (1, 0)) for row in mesh.everyone.sum_(results).cpu().split(lengths)]
