"""Turns the layout flags into a checked plan of what goes where. No weight is loaded here."""

from dataclasses import dataclass
from datetime import timedelta

import torch

from plait.config.layout import LayoutSettings, ShardingStrategy
from plait.config.model import DtypeName
from plait.errors import UserError
from plait.models.spec import ModelSpec
from plait.parallel.layout import Layout, check_layout
from plait.parallel.mesh import Mesh, build_mesh
from plait.parallel.stages import Stage, plan_stages
from plait.parallel.world import World

# The document length at which layers and the head are weighed against each other.
_TYPICAL_LENGTH = 2048


@dataclass(frozen=True)
class Placement:
    layout: Layout
    stages: list[Stage]
    strategy: ShardingStrategy
    timeout: timedelta
    has_experts: bool

    @classmethod
    def of(cls, settings: LayoutSettings, spec: ModelSpec, ranks: int) -> "Placement":
        layout = Layout.of(settings, ranks)
        check_layout(layout, spec.objection_to)
        length = min(_TYPICAL_LENGTH, spec.max_positions)
        stages = plan_stages(
            [layer.flops(spec.hidden_size, length) for layer in spec.layers],
            spec.head_flops(length),
            layout,
            settings.decoder_first_pipeline_num_layers,
            settings.decoder_last_pipeline_num_layers,
        )
        timeout = timedelta(minutes=settings.distributed_timeout_minutes)
        return cls(
            layout,
            stages,
            settings.data_parallel_sharding_strategy,
            timeout,
            spec.router is not None,
        )

    def connect(self, world: World) -> Mesh:
        world.barrier()  # ranks arrive far apart, and new groups do not wait long
        sharded = self.strategy != "no_shard"
        return build_mesh(
            world, self.layout, sharded=sharded, has_experts=self.has_experts, timeout=self.timeout
        )


def compute_dtype(name: DtypeName | None, device: torch.device) -> torch.dtype:
    has_bfloat16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bfloat16" and not has_bfloat16:
        raise UserError("This GPU has no bfloat16. Use --torch_dtype float16.")
    if name is not None:
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if has_bfloat16 else torch.float16
