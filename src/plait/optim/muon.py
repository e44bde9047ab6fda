"""Muon: momentum, orthogonalised on whole matrices so that the layout does not matter.

One rank does each matrix. In each round of a step, an all-to-all brings it the pieces, a second
takes the pieces of the update back, and broadcasts take them on to the other replicas.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from plait.config.optimizer import OptimizerSettings
from plait.kernels.newton_schulz import NEWTON_SCHULZ, Iteration
from plait.kernels.table import KernelTable
from plait.optim.teams import Job, Round, Team
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Box, shape_of, within
from plait.parallel.store import Shard

Rate = Callable[[Shard], float]  # a parameter's learning rate

# What a rank orthogonalises at once. A GPU needs large collectives and batches, and a CPU does not.
ROUND_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 26}


class Muon:
    def __init__(
        self, shards: Sequence[Shard], mesh: Mesh, settings: OptimizerSettings, kernels: KernelTable
    ) -> None:
        """`shards` must include empty pieces, since their ranks join the collectives too."""
        self._settings = settings
        self.momentum: Mapping[Shard, Tensor] = {s: torch.zeros_like(s.value) for s in shards}
        self._shards = [shard for shard in shards if shard.value.numel()]
        by_team: dict[Team, list[Shard]] = defaultdict(list)
        for shard in shards:
            by_team[Team.of(shard, mesh)].append(shard)
        self._rounds: list[_Round] = []
        if "muon" not in settings.optimizer:
            return
        iteration = _iteration_of_all(mesh, kernels)
        for team, members in by_team.items():
            # NCCL allocates for its first all-to-all, and later the GPU's memory may be taken.
            ones = [1] * team.size
            team.exchange(torch.zeros(team.size, device=mesh.device), ones, ones)
            self._rounds += [
                _Round(team, jobs, iteration, mesh.device)
                for jobs in team.rounds(members, ROUND_ELEMENTS[mesh.device.type])
            ]

    @torch.no_grad()
    def step(self, rate: Rate) -> None:
        """Nesterov's directions take the place of the gradients."""
        settings, shards, directions = self._settings, self._shards, self.momentum
        if shards:
            grads, momenta = [s.grad for s in shards], [self.momentum[s] for s in shards]
            torch._foreach_lerp_(momenta, grads, 1 - settings.muon_momentum)
            if settings.muon_use_nesterov:
                torch._foreach_lerp_(grads, momenta, settings.muon_momentum)
                directions = dict(zip(shards, grads, strict=True))
            decays = [1 - rate(shard) * settings.weight_decay for shard in shards]
            torch._foreach_mul_([shard.value for shard in shards], decays)

        def step_size(shard: Shard) -> float:
            scale = math.sqrt(max(shard.spec.shape[-2:])) * settings.muon_extra_scale_factor
            return rate(shard) * scale

        for round_ in self._rounds:
            round_.run(directions, step_size)


def _iteration_of_all(mesh: Mesh, kernels: KernelTable) -> Iteration:
    """Pieces travel in the iteration's dtype, so if one rank takes the twin, all must."""
    own, twin = kernels.choose(NEWTON_SCHULZ), NEWTON_SCHULZ.twin.function
    twins = mesh.everyone.sum_(torch.tensor([int(own is twin)], device=mesh.device))
    return twin if twins.item() else own


@dataclass(frozen=True)
class _Piece:
    """What one member of a team holds of a job."""

    job: Job
    box: Box
    is_sent: bool  # of the members with the same piece, only the first sends it

    @property
    def elements(self) -> int:
        return math.prod(shape_of(self.box))

    def in_shard(self, tensor: Tensor) -> Tensor:
        return tensor[within(self.box, self.job.shard.box)]


class _Round:
    """This rank's part in a round, as the holder of some pieces and the owner of some jobs."""

    def __init__(self, team: Team, jobs: Round, iteration: Iteration, device: torch.device) -> None:
        self._team, self._iteration, self._device = team, iteration, device

        def pieces(of: Sequence[Job], member: int) -> list[_Piece]:
            boxes = ((job, team.piece(job, member)) for job in of)
            return [_Piece(job, box, member % team.copies(job) == 0) for job, box in boxes if box]

        # The pieces that this rank holds, by the replica and the member that own their jobs.
        self._held = [[pieces(owned, team.member) for owned in replica] for replica in jobs]
        # The pieces of this rank's jobs, by the member that holds them.
        mine = jobs[team.replicas.rank][team.member]
        self._owned = [pieces(mine, member) for member in range(team.size)]
        # Matrices of one shape are done as a batch, in which each job has a range.
        self._batch_sizes: Counter[tuple[int, ...]] = Counter()
        self._ranges: dict[Job, slice] = {}
        for job in mine:
            start = self._batch_sizes[job.matrix_shape]
            self._batch_sizes[job.matrix_shape] += math.prod(shape_of(job.box)[:-2])
            self._ranges[job] = slice(start, self._batch_sizes[job.matrix_shape])

    def run(self, directions: Mapping[Shard, Tensor], step_size: Rate) -> None:
        replicas = self._team.replicas
        batches = self._gather(directions)
        for shape in batches:
            batches[shape] = self._iteration.orthogonalise(batches[shape])
        own_updates = self._scatter(batches)
        del batches
        for replica, by_owner in enumerate(self._held):
            if not (pieces := list(chain(*by_owner))):
                continue
            updates = own_updates if replica == replicas.rank else self._empty(_elements(pieces))
            replicas.broadcast_(updates, replica)
            for piece, update in zip(pieces, _unpack(updates, pieces), strict=True):
                shard = piece.job.shard
                piece.in_shard(shard.value).sub_(update, alpha=step_size(shard))

    def _gather(self, directions: Mapping[Shard, Tensor]) -> dict[tuple[int, ...], Tensor]:
        """The whole matrices of this rank's jobs, in batches by their shape."""
        sent, received = (
            [[piece for piece in pieces if piece.is_sent] for pieces in by_member]
            for by_member in (self._held[self._team.replicas.rank], self._owned)
        )
        flat = self._exchange(lambda p: p.in_shard(directions[p.job.shard]), sent, received)
        batches = {shape: self._empty(size, *shape) for shape, size in self._batch_sizes.items()}
        pieces = list(chain(*received))
        _copy([self._in_batch(piece, batches) for piece in pieces], _unpack(flat, pieces))
        return batches

    def _scatter(self, batches: Mapping[tuple[int, ...], Tensor]) -> Tensor:
        """This rank's pieces of its own team's updates, end to end."""
        held = self._held[self._team.replicas.rank]
        return self._exchange(lambda piece: self._in_batch(piece, batches), self._owned, held)

    def _exchange(
        self,
        read: Callable[[_Piece], Tensor],
        sent: Sequence[Sequence[_Piece]],
        received: Sequence[Sequence[_Piece]],
    ) -> Tensor:
        pieces = list(chain(*sent))
        flat = self._empty(_elements(pieces))
        _copy(_unpack(flat, pieces), [read(piece) for piece in pieces])
        return self._team.exchange(flat, list(map(_elements, sent)), list(map(_elements, received)))

    def _in_batch(self, piece: _Piece, batches: Mapping[tuple[int, ...], Tensor]) -> Tensor:
        job = piece.job
        matrices = batches[job.matrix_shape][self._ranges[job]].view(shape_of(job.box))
        return matrices[within(piece.box, job.box)]

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._iteration.dtype, device=self._device)


def _elements(pieces: Sequence[_Piece]) -> int:
    return sum(piece.elements for piece in pieces)


def _unpack(flat: Tensor, pieces: Sequence[_Piece]) -> list[Tensor]:
    """Views of pieces that lie end to end."""
    if not pieces:
        return []
    parts = flat.split([piece.elements for piece in pieces])
    return [part.view(shape_of(piece.box)) for part, piece in zip(parts, pieces, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
