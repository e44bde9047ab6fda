"""This rank's process groups on a layout."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from plait.parallel.collectives import Group
from plait.parallel.layout import Layout
from plait.parallel.world import World


@dataclass(frozen=True)
class Mesh:
    """The default is one process."""

    layout: Layout = field(default_factory=Layout)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    everyone: Group = field(default_factory=Group)
    tp: Group = field(default_factory=Group)
    cp: Group = field(default_factory=Group)
    pp: Group = field(default_factory=Group)
    pipeline_ends: Group = field(default_factory=Group)  # the first and last PP rank
    # DP × CP ranks hold the same weights: `replicas` copies, each cut among `shards` ranks.
    shards: Group = field(default_factory=Group)
    replicas: Group = field(default_factory=Group)
    weight_mesh: DeviceMesh | None = None
    dp_rank: int = 0


def build_mesh(world: World, layout: Layout, *, sharded: bool, timeout: timedelta) -> Mesh:
    """TP ranks are adjacent, then CP, DP and PP, so that the busiest groups stay on one node."""
    if world.size == 1:
        return Mesh(layout, world.device)

    def group(rows: Tensor, *, even_alone: bool = False) -> Group:
        if rows.shape[1] == 1 and not even_alone:
            return Group()
        handle, _ = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout)
        if handle is None:
            return Group()
        members = Group(dist.get_world_size(handle), dist.get_rank(handle), handle)
        # NCCL connects on first use, which would otherwise fall into the first step.
        members.sum_(torch.zeros(1, device=world.device))
        return members

    grid = torch.arange(world.size).view(layout.pp, layout.dp, layout.cp, layout.tp)
    holders = layout.dp * layout.cp
    weight_grid = grid.view(layout.pp, layout.instances if sharded else holders, -1, layout.tp)
    replicas = group(_along(weight_grid, 1))
    shards = group(_along(weight_grid, 2), even_alone=holders > 1)
    pp_rank, dp_rank, _, tp_rank = (grid == world.rank).nonzero()[0].tolist()
    return Mesh(
        layout,
        world.device,
        everyone=group(grid.view(1, -1)),
        tp=group(_along(grid, 3)),
        cp=group(_along(grid, 2)),
        pp=group(_along(grid, 0)),
        pipeline_ends=group(_along(grid, 0)[:, [0, -1]]) if layout.pp > 1 else Group(),
        shards=shards,
        replicas=replicas,
        weight_mesh=_weight_mesh(world, weight_grid[pp_rank, :, :, tp_rank], replicas, shards),
        dp_rank=dp_rank,
    )


def _along(grid: Tensor, axis: int) -> Tensor:
    """One row for each line of ranks along an axis."""
    return grid.movedim(axis, -1).reshape(-1, grid.shape[axis])


def _weight_mesh(world: World, ranks: Tensor, replicas: Group, shards: Group) -> DeviceMesh | None:
    if shards.handle is None:
        return None
    if replicas.handle is None:
        return DeviceMesh.from_group(shards.handle, world.device.type, mesh_dim_names=("shard",))
    return DeviceMesh.from_group(
        [replicas.handle, shards.handle],
        world.device.type,
        mesh=ranks.contiguous(),
        mesh_dim_names=("replicate", "shard"),
    )
