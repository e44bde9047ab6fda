"""Megatron's four sharding strategies, as settings of FSDP2."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from plait.config.layout import ShardingStrategy
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import parameter_specs


class DataParallel:
    """One pipeline stage under FSDP. Gradients are summed in fp32, never averaged."""

    def __init__(
        self,
        stage: Any,
        sharded: Collection[str],
        mesh: Mesh,
        dtype: torch.dtype,
        strategy: ShardingStrategy,
    ) -> None:
        """FSDP takes the parameters named in `sharded`. Each layer, and the head, is a unit."""
        self._shards_weights = strategy == "optim_grads_params"
        self._shards_gradients = self._shards_weights or strategy == "optim_grads"
        ignored = {p for name, p in stage.named_parameters() if name not in sharded}
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        # Experts have their own holders. Each is <unit>.<matrix>.weight, or an adapter beside it.
        specs = parameter_specs(stage).items()
        expert_units = dict.fromkeys(
            name.rsplit(".", 2)[0] for name, s in specs if s.is_expert and name.endswith(".weight")
        )
        units = [(stage.get_submodule(name), mesh.experts) for name in expert_units]
        head = getattr(stage, "head", None)
        layers = [*stage.layers.values(), *([] if head is None else [head])]
        units += [(module, mesh.dense) for module in (*layers, stage)]

        self._units: list[FSDPModule] = []
        for module, holders in units:
            if holders.device_mesh is None and module is not stage:
                continue
            fully_shard(
                module,
                mesh=holders.device_mesh or mesh.experts.device_mesh,  # FSDP always needs a root
                mp_policy=policy,
                reshard_after_forward=self._shards_weights and module not in (head, stage),
                shard_placement_fn=partial(_axis_to_cut, holders.shards.size),
                ignored_params=ignored,
            )
            if dtype != torch.float32:
                module.register_forward_pre_hook(_keep_gradients_in_fp32)
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            self._units.append(module)
        self._root = self._units[-1]
        self._prefetch_a_layer_ahead(layers)

    def _prefetch_a_layer_ahead(self, layers: list[nn.Module]) -> None:
        """By itself FSDP gathers a layer's experts too late, since the host waits just before."""
        units: list[list[FSDPModule]] = [
            [m for m in layer.modules() if isinstance(m, FSDPModule)] for layer in layers
        ]
        units = [group for group in units if group]
        leaders = [self._root, *(group[0] for group in units)]
        for leader, upcoming in zip(leaders, units, strict=False):
            leader.set_modules_to_forward_prefetch(upcoming)
        for leader, upcoming in zip([self._root, *leaders[:1:-1]], units[::-1], strict=False):
            leader.set_modules_to_backward_prefetch(upcoming)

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
        # The embedding's gradient comes last and its weight is needed first, so nothing could hide
        # their traffic. They and the rest of the root stay whole until the step's end.
        if not is_last:
            self._root.set_requires_gradient_sync(False, recurse=False)
            self._root.set_reshard_after_backward(False, recurse=False)

    def finish_postponed(self) -> None:
        self.before_backward(is_last=True, postponing=False)
        # FSDP has no public call that reduces outside a backward pass. torch's own pipeline
        # stages use this one.
        self._root._get_fsdp_state()._root_post_backward_final_callback()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()


def _axis_to_cut(shards: int, parameter: nn.Parameter) -> Shard:
    """A few experts would have to be padded to many, so their rows are cut instead."""
    by_rows = parameter.ndim == 3 and len(parameter) % shards and not parameter.shape[1] % shards
    return Shard(1 if by_rows else 0)


def _keep_gradients_in_fp32(module: nn.Module, _: Any) -> None:
    """Runs after FSDP's hook, which makes the gathered parameters on first use."""
    for parameter in module.parameters():
        is_gathered = parameter.requires_grad and not isinstance(parameter, DTensor)
        if is_gathered and parameter.grad_dtype != torch.float32:
            parameter.grad_dtype = torch.float32
