"""A tower with Plait's parameters. Every TP and CP rank holds it whole, and encodes a share."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plait.batch import MediaShare
from plait.kernels.matmul import Matmuls
from plait.models.layers.context import BuildContext, Stream
from plait.models.layers.linear import Linear
from plait.models.names import Link
from plait.models.vision.towers import VisionSpec
from plait.parallel.collectives import with_backward
from plait.parallel.sharding import Component, Init, ParameterSpec, declare


class _CurrentStream:
    """transformers' code calls the linear layers with nothing but their input."""

    stream: Stream | None = None

    @contextmanager
    def set_to(self, stream: Stream | None) -> Iterator[None]:
        earlier, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = earlier

    def for_recomputation(self) -> tuple[AbstractContextManager, AbstractContextManager]:
        return nullcontext(), self.set_to(self.stream)


class _TowerLinear(Linear):
    """Takes the place of torch's, so that a tower can carry an adapter."""

    def __init__(self, current: _CurrentStream, matmuls: Matmuls, **specs: ParameterSpec) -> None:
        super().__init__(**specs)
        self._current, self.matmuls, self.base_matmuls = current, matmuls, matmuls

    def forward(self, x: Tensor) -> Tensor:
        assert self._current.stream is not None
        output = self.project(x.flatten(0, -2), self._current.stream)
        return output.unflatten(0, x.shape[:-1])


class VisionEncoder(nn.Module):
    def __init__(self, spec: VisionSpec, context: BuildContext) -> None:
        super().__init__()
        self.spec, self.context, self._current = spec, context, _CurrentStream()
        self.links: list[Link] = []
        self._kernels = spec.choose_kernels(context.kernels)
        for name, module in spec.build().items():
            self.add_module(name, module)
        tower: Any = self.get_submodule(spec.modules[0])
        if context.options.recompute_vision:
            options = {"use_reentrant": False, "context_fn": self._current.for_recomputation}
            # Newer transformers has renamed it, and warns about the old name.
            enable = getattr(tower, "activation_checkpointing_enable", None)
            (enable or tower.gradient_checkpointing_enable)(options)
        for name, module in list(self.named_modules()):
            if next(module.parameters(recurse=False), None) is not None:
                self._adopt(name, module)

    def _adopt(self, name: str, module: nn.Module) -> None:
        component: Component = "aligner" if f"{name}.".startswith(self.spec.aligner) else "vit"
        usual = ParameterSpec((), Init(), partial_gradient=True, component=component)
        specs = {}
        for kind, parameter in module.named_parameters(recurse=False):
            is_vector = parameter.ndim == 1
            init = Init(constant=kind == "weight") if is_vector else Init(self.context.init_std)
            specs[kind] = replace(usual, axes=tuple(parameter.shape), init=init)
        if isinstance(module, nn.Linear):
            self.set_submodule(name, _TowerLinear(self._current, self.context.matmuls, **specs))
        else:
            for kind, spec in specs.items():
                declare(module, kind, spec)
        self.links.append(Link(f"model.{name}", (f"vision.{name}",)))

    def with_arguments(self, share: MediaShare) -> MediaShare:
        """Do the host's part of the tower's work. Any thread may, ahead of the pass."""
        if share.arguments is not None or not share.pixels:
            return share
        return replace(share, arguments=self.spec.arguments(self, share.grids, share.rows.device))

    def forward(self, stream: Stream, dtype: torch.dtype) -> list[Tensor] | None:
        """For the residual stream's tokens, with zeros for text: the features that replace their
        embeddings, each deepstack level's, and each MTP depth's. None if all would be zeros.
        """
        batch, hidden = stream.batch, self.context.hidden_size
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in self.parameters())
        if batch.media is None and not learns:
            return None
        table = self._table(stream, dtype, learns)
        table = with_backward(table, self.context.cp.sum, self.context.cp.sum)
        text = torch.zeros_like(batch.tokens)
        parts = [
            table[:, : hidden if depth else None].index_select(
                0, text if shifted.feature_rows is None else shifted.feature_rows
            )
            for depth, shifted in enumerate((batch, *batch.ahead))
        ]
        return list(self.context.tp.leave(torch.cat(parts, dim=1)).split(hidden, dim=1))

    def _table(self, stream: Stream, dtype: torch.dtype, learns: bool) -> Tensor:
        """The features of this rank's share, among zeros for the other ranks'."""
        share, device = stream.batch.media, stream.batch.tokens.device
        width = self.context.hidden_size * (1 + self.spec.deepstack)
        table = torch.zeros(share.table_rows if share else 1, width, dtype=dtype, device=device)
        with self._current.set_to(stream):
            if share is not None and share.pixels:
                pixels = torch.cat([part.to(device, non_blocking=True) for part in share.pixels])
                features = self._encode(
                    pixels.to(dtype), self.with_arguments(share).arguments or {}
                )
                return table.index_copy(0, share.rows, features)
            if not learns:
                return table
            # Other ranks wait for this one's gradients, so a blank image gives it zeros.
            shape, grid = self.spec.blank()
            arguments = self.spec.arguments(self, [grid], device)
            return table + self._encode(table.new_zeros(shape), arguments)[:0].sum()

    def _encode(self, pixels: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        return self.spec.encode(self, pixels, {**arguments, **self._kernels})
