"""Finds the tokens of a micro-batch that a layer's products can leave out.

In a causal model, documents that begin alike have the same states until they differ. And the last
layer's MLP matters only where an objective reads the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from plait.batch import Example, Microbatch, Subset
from plait.parallel.collectives import with_backward
from plait.parallel.mesh import Mesh
from plait.parallel.transfer import to_device

# The shares of the tokens that must be left out to pay for gathering the others, in every product
# and in one MLP.
LEAST_REPEATED, LEAST_UNREAD = 1 / 16, 1 / 8


def with_subsets(batch: Microbatch, mesh: Mesh, *, shares_prefixes: bool) -> Microbatch:
    examples, tokens = batch.examples, sum(batch.lengths)
    mine = slice(mesh.cp.rank, None, mesh.cp.size)
    origins, is_read = np.arange(tokens), np.zeros(tokens, bool)
    if examples:
        ends = np.cumsum([len(example) for example in examples])
        is_read[: ends[-1]] = np.concatenate([example.weights for example in examples]) != 0
        is_read[ends - 1] = True
        if shares_prefixes:
            origins[: ends[-1]] = origins_of(examples)
    origins, is_read = origins[mine], is_read[mine]
    is_read[0] = True  # a subset is never empty
    distinct = _subset(origins, np.ones_like(is_read), LEAST_REPEATED, mesh)
    read = None if batch.ahead else _subset(origins, is_read, LEAST_UNREAD, mesh)
    return replace(batch, distinct=distinct, read=read or distinct)


def origins_of(examples: Sequence[Example]) -> NDArray[np.int64]:
    """For each token of the stream, the place of one that stands for all with its history."""
    ends = np.cumsum([len(example) for example in examples])
    origins = np.arange(ends[-1])
    by_document = np.split(origins, ends[:-1])
    histories = [_history(example) for example in examples]
    # In this order, a document shares no more with any earlier one than with its neighbour.
    order = sorted(range(len(examples)), key=lambda index: histories[index].tobytes())
    for earlier, later in pairwise(order):
        length = min(len(histories[earlier]), len(histories[later]))
        differs = (histories[earlier][:length] != histories[later][:length]).any(1)
        shared = int(differs.argmax()) if differs.any() else length
        by_document[later][:shared] = by_document[earlier][:shared]
    return origins


def _history(example: Example) -> NDArray[np.int64]:
    """[tokens, values] of what decides the states. It ends where pixels would decide them too."""
    columns = [example.tokens[:, None]]
    if example.routes is not None:
        columns.append(example.routes.reshape(len(example), -1))
    stop = min((media.places[0] for media in example.media), default=len(example))
    return np.concatenate(columns, axis=1, dtype=np.int64)[:stop]


def _subset(
    origins: NDArray[np.int64], is_needed: NDArray[np.bool_], least: float, mesh: Mesh
) -> Subset | None:
    needed = np.flatnonzero(is_needed)
    _, firsts, groups = np.unique(origins[needed], return_index=True, return_inverse=True)
    if len(firsts) > (1 - least) * len(origins):
        return None
    rows = np.zeros_like(origins)
    rows[needed] = groups
    sizes = np.bincount(groups)
    arrays = (needed[firsts], rows, needed[groups.argsort(kind="stable")], sizes.cumsum() - sizes)
    return Subset(*(to_device(array, mesh.device) for array in arrays))


def take(x: Tensor, subset: Subset | None) -> Tensor:
    """From [tokens, ...] to [kept, ...]."""
    if subset is None:
        return x

    def put_back(grad: Tensor) -> Tensor:
        return grad.new_zeros(len(subset.rows), *grad.shape[1:]).index_copy_(0, subset.kept, grad)

    return with_backward(x, lambda x: x.index_select(0, subset.kept), put_back)


def spread(x: Tensor, subset: Subset | None) -> Tensor:
    """From [kept, channels] to [tokens, channels]."""
    if subset is None:
        return x

    def add_up(grad: Tensor) -> Tensor:  # gathering, unlike scattering, sums in a fixed order
        return F.embedding_bag(subset.members, grad.contiguous(), subset.starts, mode="sum")

    return with_backward(x, lambda x: x.index_select(0, subset.rows), add_up)
