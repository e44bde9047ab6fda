"""Divides Muon's matrices among the ranks that hold them, so that one rank does each."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from plait.parallel.collectives import Group
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Box, overlap, shape_of, whole
from plait.parallel.store import Shard


@dataclass(frozen=True, eq=False)
class Job:
    """Whole matrices of one parameter: its only one, or those of some experts."""

    shard: Shard
    box: Box

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        return shape_of(self.box)[-2:]

    @property
    def elements(self) -> int:
        return math.prod(shape_of(self.box))

    @property
    def cost(self) -> int:
        """In proportion to the iteration's FLOPs."""
        short, long = sorted(self.matrix_shape)
        return self.elements * short * (2 * long + short) // long


# The jobs that are done at the same time, by replica and then by member of its team.
Round = list[list[list[Job]]]


@dataclass(frozen=True)
class Team:
    """The ranks whose pieces make up whole matrices. Each replica of the weights has its own.

    The members are `row_shards` × `tp` neighbours within `group`.
    """

    group: Group
    replicas: Group
    row_shards: int = 1
    tp: int = 1

    @classmethod
    def of(cls, shard: Shard, mesh: Mesh) -> "Team":
        holders = mesh.holders(shard.spec)
        if shard.spec.is_expert and shard.box[1:] == shard.spec.box[1:]:
            return cls(Group(), holders.replicas)  # this rank has whole experts
        if shard.spec.is_expert or mesh.tp.size == 1:
            return cls(holders.shards, holders.replicas, holders.shards.size)
        group = mesh.tp if holders.shards.size == 1 else mesh.stage
        return cls(group, holders.replicas, holders.shards.size, mesh.tp.size)

    @property
    def size(self) -> int:
        return self.row_shards * self.tp

    @property
    def member(self) -> int:
        """This rank's place in the team."""
        return self.group.rank % self.size

    def piece(self, job: Job, member: int) -> Box | None:
        """The part of a job that a member holds, if any."""
        row_shard, tp_rank = divmod(member, self.tp)
        spec = job.shard.spec
        *experts, rows, columns = spec.box if self.tp == 1 else spec.box_on(tp_rank, self.tp)
        count = math.ceil((rows.stop - rows.start) / self.row_shards)  # as FSDP cuts them
        start = rows.start + row_shard * count
        return overlap(job.box, (*experts, slice(start, min(start + count, rows.stop)), columns))

    def copies(self, job: Job) -> int:
        """How many neighbouring members hold each piece."""
        return 1 if self.tp == 1 else job.shard.spec.copies(self.tp)

    def exchange(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all, with so many elements to and from each member."""
        if self.size == 1:
            return flat
        before = [0] * (self.group.rank - self.member)
        after = [0] * (self.group.size - len(before) - self.size)
        return self.group.exchange_uneven(flat, before + sent + after, before + received + after)

    def rounds(self, shards: Sequence[Shard], budget: int) -> Iterator[Round]:
        """Each job goes to the rank with the least to do in its round, the dearest jobs first.

        In a round, no rank gets more than `budget` elements, unless a single matrix has more.
        """
        workers = self.replicas.size * self.size
        jobs = [job for shard in shards for job in self._jobs(shard, workers, budget)]
        jobs.sort(key=lambda job: (job.cost, job.matrix_shape))
        while jobs:
            given: dict[int, list[Job]] = defaultdict(list)
            loads = [(0, 0, worker) for worker in range(workers)]  # the cost, then the elements
            while jobs:
                (cost, elements, worker), job = loads[0], jobs[-1]
                elements += job.elements * self.copies(job)
                if given[worker] and elements > budget:
                    break
                given[worker].append(jobs.pop())
                heapq.heapreplace(loads, (cost + job.cost, elements, worker))
            yield [
                [given[replica * self.size + member] for member in range(self.size)]
                for replica in range(self.replicas.size)
            ]

    def _jobs(self, shard: Shard, workers: int, budget: int) -> list[Job]:
        matrix = whole(shard.spec.shape[-2:])
        if not shard.spec.is_expert:
            return [Job(shard, matrix)]
        experts = shard.box[0]
        share = (experts.stop - experts.start) // workers
        count = max(1, min(share, budget // math.prod(shape_of(matrix))))
        return [
            Job(shard, (slice(start, min(start + count, experts.stop)), *matrix))
            for start in range(experts.start, experts.stop, count)
        ]
