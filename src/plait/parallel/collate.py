"""Lays examples end to end, and takes this rank's share of the tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.batch import Example, Microbatch
from plait.parallel.mesh import Mesh


def collate(examples: Sequence[Example], mesh: Mesh, dropout_seed: int = 0) -> Microbatch:
    # One-token documents of weight 0 fill the stream until ranks can share it equally. They also
    # stand in for an empty micro-batch, which must still join every collective.
    multiple = mesh.layout.token_shards
    spare = -sum(map(len, examples)) % multiple if examples else multiple
    filler = Example(np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1, np.float32))
    examples = [*examples, *[filler] * spare]
    lengths = tuple(map(len, examples))
    mine = slice(mesh.cp.rank, None, mesh.cp.size)

    def on_device(values: NDArray, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.tensor(values, dtype=dtype)
        if mesh.device.type == "cuda":
            tensor = tensor.pin_memory().to(mesh.device, non_blocking=True)
        return tensor

    def joined(arrays: Sequence[NDArray]) -> NDArray:
        return np.concatenate(arrays)[mine]

    documents = np.repeat(np.arange(len(examples)), lengths)[mine]
    weights = joined([example.weights for example in examples])
    supervised = np.flatnonzero(weights)
    sources = np.array([example.source for example in examples])
    return Microbatch(
        lengths=lengths,
        tokens=on_device(joined([example.tokens for example in examples])),
        positions=on_device(joined([np.arange(length) for length in lengths])),
        documents=on_device(documents),
        supervised=on_device(supervised),
        targets=on_device(joined([example.targets for example in examples])[supervised]),
        weights=on_device(weights[supervised], torch.float32),
        sources=on_device(sources[documents[supervised]]),
        dropout_seed=dropout_seed,
    )
