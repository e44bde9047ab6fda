"""A rank's parameters: their memory, their fp32 masters, and data parallelism through FSDP2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from plait.config.layout import ShardingStrategy
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Box, ParameterSpec, TensorSource, parameter_specs

if TYPE_CHECKING:
    from plait.parallel.fsdp import DataParallel


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's piece of one parameter."""

    name: str
    spec: ParameterSpec
    box: Box
    parameter: nn.Parameter
    value: Tensor  # a plain tensor, which is the fp32 master if the parameter is trained
    owned: bool  # of all the ranks that hold this piece, this one counts and saves it

    @property
    def grad(self) -> Tensor:
        if self.parameter.grad is None:
            raise RuntimeError(f"{self.name} is trained, but has no gradient")
        return _local(self.parameter.grad)


class ParameterStore:
    """Gives memory to this rank's pipeline stages, which arrive on the meta device."""

    def __init__(
        self,
        stages: Sequence[nn.Module],
        mesh: Mesh,
        dtype: torch.dtype,
        strategy: ShardingStrategy,
        borrowed: frozenset[str] = frozenset(),
    ) -> None:
        """`borrowed` names the parameters that are copies of another stage's."""
        self.data_parallel: list[DataParallel] = []
        self.shards: list[Shard] = []
        for stage in stages:
            specs = parameter_specs(stage)
            sharded = set()
            for name, spec in specs.items():
                parameter = stage.get_parameter(name)
                # A frozen weight has no gradient or optimizer state: only full sharding helps it.
                gains = parameter.requires_grad or strategy == "optim_grads_params"
                if gains and not spec.is_buffer and mesh.holders(spec).device_mesh is not None:
                    sharded.add(name)
                # Under FSDP a trained parameter is its own master, and is cast as it is gathered.
                if not (spec.is_buffer or (name in sharded and parameter.requires_grad)):
                    parameter.data = parameter.data.to(dtype)
            if mesh.dense.device_mesh is not None or mesh.experts.device_mesh is not None:
                from plait.parallel import fsdp  # slow to import

                self.data_parallel.append(fsdp.DataParallel(stage, sharded, mesh, dtype, strategy))
            constants = dict(stage.named_buffers())  # a vision tower's, which no file holds
            stage.to_empty(device=mesh.device)
            for name, value in constants.items():
                stage.get_buffer(name).copy_(value)
            self.shards += [
                _make_shard(name, spec, stage.get_parameter(name), mesh, name in borrowed)
                for name, spec in specs.items()
            ]
        self.trained = [shard for shard in self.shards if shard.parameter.requires_grad]
        self._owned = {shard.name: shard for shard in self.shards if shard.owned}
        self._mesh = mesh

    @torch.no_grad()
    def load(self, weights: TensorSource, saved: TensorSource | None = None) -> None:
        """Read this rank's pieces. Those that training changes may come from a checkpoint."""
        for shard in self.shards:
            source = weights
            if saved is not None and (shard.parameter.requires_grad or shard.name in saved):
                source = saved
            if shard.value.numel():
                shard.value.copy_(source.read(shard.name, shard.box))
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Bring the weights that compute up to date with their masters."""
        stale = [shard for shard in self.trained if shard.value.dtype != shard.parameter.dtype]
        if stale:
            parameters: list[Tensor] = [shard.parameter for shard in stale]
            torch._foreach_copy_(parameters, [shard.value for shard in stale])

    def whole(self, name: str, shape: Sequence[int], *, gradient: bool = False) -> Tensor:
        """A parameter or its gradient in fp32, on every rank. All ranks must call this together."""
        tensor = torch.zeros(shape, device=self._mesh.device)
        if (shard := self._owned.get(name)) is not None:
            tensor[shard.box] = shard.grad if gradient else shard.value
        return self._mesh.everyone.sum_(tensor)

    def before_backward(self, stage: int, *, is_last: bool, postponing: bool = False) -> None:
        if self.data_parallel:
            self.data_parallel[stage].before_backward(is_last=is_last, postponing=postponing)

    def finish_postponed(self) -> None:
        for stage in self.data_parallel:
            stage.finish_postponed()

    def release(self) -> None:
        """Drop gathered weights, which a pass may have kept for the next micro-batch."""
        for stage in self.data_parallel:
            stage.release()

    def clear_gradients(self) -> None:
        for shard in self.trained:
            shard.parameter.grad = shard.value.grad = None


def _make_shard(
    name: str, spec: ParameterSpec, parameter: Any, mesh: Mesh, is_borrowed: bool
) -> Shard:
    box, value, holders = spec.box, _local(parameter).detach(), mesh.holders(spec)
    if _is_distributed(parameter):
        axis = parameter.placements[-1].dim  # which FSDP cuts as torch.chunk does
        start = (
            box[axis].start + -(-parameter.shape[axis] // holders.shards.size) * holders.shards.rank
        )
        box = (*box[:axis], slice(start, start + value.shape[axis]), *box[axis + 1 :])
        is_first_holder = holders.replicas.rank == 0
    else:
        is_first_holder = holders.replicas.rank == holders.shards.rank == 0
    if parameter.requires_grad and parameter.dtype != torch.float32:
        parameter.grad_dtype = torch.float32
        value = torch.empty_like(value, dtype=torch.float32)
    is_first_copy = mesh.tp.rank % spec.copies(mesh.tp.size) == 0
    owned = is_first_holder and is_first_copy and not is_borrowed and value.numel() > 0
    return Shard(name, spec, box, parameter, value, owned)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


@torch.no_grad()
def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if _is_distributed(tensor) else tensor
