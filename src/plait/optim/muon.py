"""Muon: momentum, orthogonalised on whole matrices so that the layout does not matter."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.config.optimizer import OptimizerSettings
from plait.parallel.collectives import Group
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Box, shape_of, whole, within
from plait.parallel.store import Shard

Rate = Callable[[Shard], float]  # a parameter's learning rate

# Megatron's five Newton-Schulz steps.
_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Brings the singular values of each [..., rows, columns] matrix close to 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    for a, b, c in _COEFFICIENTS:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.mT if is_tall else x).contiguous()


@dataclass(frozen=True)
class _Matrices:
    """Whole matrices of a parameter, which a group's pieces add up to."""

    shard: Shard
    box: Box
    contributes: bool  # of ranks with the same piece, only one does


class Muon:
    def __init__(self, shards: Sequence[Shard], mesh: Mesh, settings: OptimizerSettings) -> None:
        """`shards` must include empty pieces, since their ranks join the collectives too."""
        self._settings = settings
        self.momentum: Mapping[Shard, Tensor] = {s: torch.zeros_like(s.value) for s in shards}
        self._by_group: dict[Group, list[_Matrices]] = defaultdict(list)
        for shard in shards:
            if not shard.spec.is_expert:
                group, matrices = mesh.stage, _Matrices(shard, whole(shard.spec.shape), shard.owned)
            elif shard.box[1:] == shard.spec.box[1:]:
                group, matrices = Group(), _Matrices(shard, shard.box, True)
            else:
                group, matrices = mesh.experts.shards, _Matrices(shard, shard.spec.box, True)
            self._by_group[group].append(matrices)

    @torch.no_grad()
    def step(self, rate: Rate) -> None:
        for group, members in self._by_group.items():
            if self._settings.optimizer == "muon":
                for matrices in members:
                    self._apply(matrices, orthogonalise(self._direction(matrices, group)), rate)
            else:
                for start in range(0, len(members), group.size):
                    self._share_out(members[start : start + group.size], group, rate)

    def _share_out(self, members: Sequence[_Matrices], group: Group, rate: Rate) -> None:
        """Rank i orthogonalises member i, while the other ranks do theirs."""
        mine = None
        for rank, matrices in enumerate(members):
            direction = self._direction(matrices, group)
            mine = direction if rank == group.rank else mine
        mine = None if mine is None else orthogonalise(mine)
        for rank, matrices in enumerate(members):
            is_mine = rank == group.rank and mine is not None
            update = mine if is_mine else matrices.shard.value.new_empty(shape_of(matrices.box))
            assert update is not None
            self._apply(matrices, group.broadcast_(update, rank), rate)

    def _direction(self, matrices: _Matrices, group: Group) -> Tensor:
        shard, keep = matrices.shard, self._settings.muon_momentum
        joined = shard.value.new_zeros(shape_of(matrices.box))
        if shard.value.numel():
            piece = self.momentum[shard].lerp_(shard.grad, 1 - keep)
            if self._settings.muon_use_nesterov:
                piece = shard.grad.lerp(piece, keep)
            if matrices.contributes:
                joined[within(shard.box, matrices.box)] = piece
        return group.sum_(joined)

    def _apply(self, matrices: _Matrices, update: Tensor, rate: Rate) -> None:
        shard, settings, lr = matrices.shard, self._settings, rate(matrices.shard)
        scale = math.sqrt(max(shard.spec.shape[-2:])) * settings.muon_extra_scale_factor
        shard.value.mul_(1 - lr * settings.weight_decay)
        shard.value.sub_(update[within(shard.box, matrices.box)], alpha=lr * scale)
