"""Everything that decides which parameters a model has, and what transformers calls them."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from plait.kernels.table import KernelTable
from plait.models.decoder import Decoder
from plait.models.families import Family
from plait.models.layers.context import TrainingOptions
from plait.models.layers.linear import Linear
from plait.models.lora import LoraPlan, add_adapters
from plait.models.names import Link, Shapes, tensors_of
from plait.models.spec import ModelSpec
from plait.parallel.mesh import Mesh
from plait.parallel.sharding import Component, ParameterSpec, parameter_specs
from plait.parallel.stages import Stage

EMBEDDING = "embedding.weight"
HEAD = "head.weight"
SCORE = "score.weight"
MTP = "mtp."  # how the names of the MTP heads' parameters start
VISION = "vision."


@dataclass(frozen=True)
class Blueprint:
    family: Family
    spec: ModelSpec
    lora: LoraPlan | None = None
    frozen: tuple[str, ...] = ()  # patterns that match the start of a parameter's name
    frozen_components: frozenset[Component] = frozenset()

    def build(
        self, stage: Stage, mesh: Mesh, options: TrainingOptions, kernels: KernelTable
    ) -> Decoder:
        decoder = Decoder(self.spec, stage, mesh, options, kernels)
        if self.lora is not None:
            add_adapters(decoder, self.lora, mesh.tp.rank)
        for name, spec in parameter_specs(decoder).items():
            parameter = decoder.get_parameter(name)
            # MTP heads may be new, so they are trained in full even beside an adapter.
            is_wanted = parameter.requires_grad or name.startswith(MTP)
            is_frozen = self.is_frozen(name) or spec.component in self.frozen_components
            parameter.requires_grad_(is_wanted and not spec.is_buffer and not is_frozen)
        return decoder

    def is_frozen(self, name: str) -> bool:
        return any(re.match(pattern, name) for pattern in self.frozen)

    def with_lora(self, plan: LoraPlan) -> "Blueprint":
        return replace(self, lora=plan)

    def untied(self) -> "Blueprint":
        return replace(self, spec=replace(self.spec, tied=False))

    @cached_property
    def _whole(self) -> Decoder:
        stage = Stage(range(len(self.spec.layers)))
        return self.build(stage, Mesh(), TrainingOptions(), KernelTable())

    @cached_property
    def parameters(self) -> dict[str, ParameterSpec]:
        return parameter_specs(self._whole)

    @cached_property
    def shapes(self) -> Shapes:
        return {name: spec.shape for name, spec in self.parameters.items()}

    @cached_property
    def trained(self) -> frozenset[str]:
        named = self._whole.named_parameters()
        return frozenset(name for name, parameter in named if parameter.requires_grad)

    @cached_property
    def trained_components(self) -> frozenset[Component]:
        return frozenset(self.parameters[name].component for name in self.trained)

    def component_of(self, module: Link) -> Component:
        return self.parameters[tensors_of([module], self.parameters)[0].parts[0]].component

    @cached_property
    def modules(self) -> list[Link]:
        """transformers' modules. A tied head is listed too, and consists of the embedding."""
        links = self.family.rows(len(self.spec.layers))
        if self.spec.vision is not None:
            links += self._whole.vision.links
        if self.spec.tied:
            links = [
                replace(link, parts=("embedding",)) if link.parts == ("head",) else link
                for link in links
            ]
        return [link for link in links if tensors_of([link], self.parameters)]

    @cached_property
    def linears(self) -> list[Link]:
        modules = dict(self._whole.named_modules())
        return [link for link in self.modules if isinstance(modules.get(link.modules[0]), Linear)]

    @cached_property
    def model_tensors(self) -> list[Link]:
        """As transformers holds them in memory. The embedding comes before a head tied to it."""
        return tensors_of(self.modules, self.parameters)

    @cached_property
    def mtp_tensors(self) -> list[list[Link]]:
        """Those of each head."""
        heads, layers = range(self.spec.mtp_heads), len(self.spec.layers)
        return [tensors_of(self.family.mtp_rows(layers, head), self.parameters) for head in heads]

    @cached_property
    def adapter_tensors(self) -> list[Link]:
        if self.lora is None:
            return []
        factors = [link for target in self.lora.targets for link in self.lora.factors(target)]
        return factors + tensors_of(self.lora.saved, self.parameters)

    @cached_property
    def distinct_tensors(self) -> list[Link]:
        """The model's, the heads' and the adapter's, with a tied matrix once, as the embedding."""
        heads = [link for head in self.mtp_tensors for link in head]
        first_names: dict[tuple[str, ...], Link] = {}
        for link in (*self.model_tensors, *heads, *self.adapter_tensors):
            first_names.setdefault(link.parts, link)
        return list(first_names.values())
