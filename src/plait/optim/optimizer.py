"""One update of this rank's fp32 masters."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait.config import Config
from plait.kernels.table import KernelTable
from plait.optim.groups import Rule, rates_of, rule_for, suits_muon
from plait.optim.muon import Muon
from plait.optim.offload import Offload, Rows, in_rows
from plait.optim.schedule import Schedule
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Component
from plait.parallel.store import Shard


@dataclass
class Counters:
    """The optimizer's state that is the same on every rank."""

    updates: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    loss_scale: float = 1.0
    updates_at_this_scale: int = 0

    @property
    def steps(self) -> int:
        return self.updates + self.skipped


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping
    learning_rates: dict[str, float]  # by log field

    @property
    def was_skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Optimizer:
    def __init__(
        self,
        shards: Sequence[Shard],
        mesh: Mesh,
        config: Config,
        schedule: Schedule,
        kernels: KernelTable,
        *,
        scales_loss: bool,
        components: Collection[Component] = (),
    ) -> None:
        """`components` are those that any rank trains, whose rates are reported."""
        self._towers = sorted(set(components) - {"llm"})
        self._config, self._schedule, self.scales_loss = config, schedule, scales_loss
        matrices = [shard for shard in shards if "muon" in config.optimizer and suits_muon(shard)]
        self._muon = Muon(matrices, mesh, config, kernels)
        self._trained = [shard for shard in shards if shard.value.numel()]
        self._shards = [shard for shard in self._trained if shard not in self._muon.momentum]
        self.counters = Counters(loss_scale=config.initial_loss_scale if scales_loss else 1.0)

        # Made now, so that memory peaks in the first step and a checkpoint can be read into them.
        self._moments = {
            shard: {name: self._zeros_for(shard) for name in _moment_names(config)}
            for shard in self._shards
        }
        self._offload: Offload | None = None
        moments = self._moments.items()
        if config.optimizer_cpu_offload:
            self._parameters = [rows for shard, state in moments for rows in in_rows(shard, state)]
            self._offload = Offload(self._parameters, mesh.device)
        else:
            self._parameters = [Rows(s, slice(None), s.value, state) for s, state in moments]

        by_rule: dict[Rule, list[Tensor]] = defaultdict(list)
        for rows in self._parameters:
            by_rule[rule_for(rows.shard, config)].append(rows.value)
        groups: list[dict[str, Any]] = [
            {"params": values, "weight_decay": rule.weight_decay, "rule": rule}
            for rule, values in by_rule.items()
        ]
        # A pipeline stage may have nothing to train.
        self._inner = _torch_optimizer(groups, config) if groups else None
        self.restore(self.counters)

    def _zeros_for(self, shard: Shard) -> Tensor:
        if self._config.optimizer_cpu_offload:
            return torch.zeros(shard.value.shape, pin_memory=shard.value.is_cuda)
        return torch.zeros_like(shard.value)

    def moments(self) -> list[tuple[str, Shard, Tensor]]:
        """(kind, parameter, tensor) for each tensor of state, which has its master's shape."""
        if self._offload is not None:
            self._offload.wait()
        return [
            (kind, shard, tensor)
            for shard, moments in self._moments.items()
            for kind, tensor in moments.items()
        ] + [("muon_momentum", s, t) for s, t in self._muon.momentum.items() if t.numel()]

    def restore(self, counters: Counters) -> None:
        self.counters = counters
        if self._inner is None:
            return
        for rows in self._parameters:
            step = rows.value.new_full((), counters.updates)
            self._inner.state[rows.value] = rows.moments | {"step": step}

    def step(self, scaled_norm: float) -> Update:
        """Apply the gradients, whose global norm is given, unless that is not finite."""
        config, counters = self._config, self.counters
        update = Update(scaled_norm / counters.loss_scale, self._learning_rates())
        if update.was_skipped:
            self._count_skip()
            return update

        factor = 1 / counters.loss_scale
        if config.clip_grad:
            factor *= min(1.0, config.clip_grad / (update.grad_norm + 1e-6))
        if factor != 1 and self._trained:
            torch._foreach_mul_([shard.grad for shard in self._trained], factor)
        self._muon.step(lambda shard: self._rate(*rates_of(shard.spec.component, config)))
        if self._inner is not None:
            for group in self._inner.param_groups:
                group["lr"] = self._rate(group["rule"].peak_lr, group["rule"].min_lr)
            if self._offload is not None:
                self._offload.step(self._inner)
            else:
                for shard in self._shards:
                    shard.value.grad = shard.grad
                self._inner.step()
        self._count_update()
        return update

    def _rate(self, peak: float, floor: float) -> float:
        return self._schedule.rate(self.counters.updates, peak, floor)

    def _learning_rates(self) -> dict[str, float]:
        config = self._config
        rates = {"learning_rate": self._rate(config.peak_lr, config.min_lr)}
        if config.decoupled_lr is not None:
            rates["decoupled_learning_rate"] = self._rate(
                config.decoupled_lr, config.decoupled_floor
            )
        for component in self._towers:
            rates[f"{component}_learning_rate"] = self._rate(*rates_of(component, config))
        return rates

    def _count_skip(self) -> None:
        counters = self.counters
        counters.skipped += 1
        counters.updates_at_this_scale = 0
        if counters.loss_scale > 1:  # an overflow is how the right scale is found
            counters.loss_scale = max(1.0, counters.loss_scale / 2)
        else:
            counters.skipped_in_a_row += 1

    def _count_update(self) -> None:
        counters = self.counters
        counters.updates += 1
        counters.skipped_in_a_row = 0
        counters.updates_at_this_scale += 1
        if self.scales_loss and counters.updates_at_this_scale >= self._config.loss_scale_window:
            counters.loss_scale *= 2
            counters.updates_at_this_scale = 0


def _torch_optimizer(groups: list[dict[str, Any]], config: Config) -> torch.optim.Optimizer:
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.sgd_momentum, fused=True)
    betas = (config.adam_beta1, config.adam_beta2)
    return torch.optim.AdamW(groups, betas=betas, eps=config.adam_eps, fused=True)


def _moment_names(config: Config) -> tuple[str, ...]:
    if config.optimizer == "sgd":
        return ("momentum_buffer",) if config.sgd_momentum else ()
    return ("exp_avg", "exp_avg_sq")
