"""Megatron's four sharding strategies, as settings of FSDP2."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from plait.config.layout import ShardingStrategy


class DataParallel:
    """One pipeline stage under FSDP. Gradients are summed in fp32, never averaged."""

    def __init__(
        self,
        stage: nn.Module,
        blocks: Iterable[nn.Module],
        mesh: DeviceMesh,
        dtype: torch.dtype,
        strategy: ShardingStrategy,
    ) -> None:
        self._shards_weights = strategy == "optim_grads_params"
        self._shards_gradients = self._shards_weights or strategy == "optim_grads"
        # A frozen weight has no gradient or optimizer state, so only full sharding gains from it.
        frozen = {parameter for parameter in stage.parameters() if not parameter.requires_grad}
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)

        self._units: list[FSDPModule] = []
        for module in (*blocks, stage):
            fully_shard(
                module,
                mesh=mesh,
                mp_policy=policy,
                reshard_after_forward=self._shards_weights and module is not stage,
                ignored_params=None if self._shards_weights else frozen,
            )
            if dtype != torch.float32:
                module.register_forward_pre_hook(_keep_gradients_in_fp32)
            unit: Any = module
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit)
        self._root = self._units[-1]

    def before_backward(self, *, is_last: bool, postponing: bool) -> None:
        """With `postponing`, weight gradients may arrive after the last backward pass."""
        is_last = is_last and not postponing
        reduces = is_last or self._shards_gradients
        self._root.set_is_last_backward(is_last)
        self._root.set_requires_gradient_sync(reduces)
        # Replicas are summed once a step. FSDP would lose that sum if the step's last reduction
        # found no new gradient, which postponing allows.
        self._root.set_requires_all_reduce(is_last or (reduces and postponing))
        self._root.set_reshard_after_backward(is_last or self._shards_weights)

    def finish_postponed(self) -> None:
        self.before_backward(is_last=True, postponing=False)
        # FSDP has no public call that reduces outside a backward pass. torch's own pipeline
        # stages use this one.
        self._root._get_fsdp_state()._root_post_backward_final_callback()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()


def _keep_gradients_in_fp32(module: nn.Module, _: Any) -> None:
    """Runs after FSDP's hook, which makes the gathered parameters on first use."""
    for parameter in module.parameters():
        is_gathered = parameter.requires_grad and not isinstance(parameter, DTensor)
        if is_gathered and parameter.grad_dtype != torch.float32:
            parameter.grad_dtype = torch.float32
