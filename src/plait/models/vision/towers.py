"""The kinds of tower: where transformers keeps their modules, and how it calls them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from plait.batch import Grid


@dataclass(frozen=True, eq=False)
class VisionSpec(ABC):
    config: Any  # transformers', of the whole model

    modules: ClassVar[tuple[str, ...]]  # of transformers' base model
    aligner: ClassVar[tuple[str, ...]]  # how the names of the aligner's modules start

    @property
    def deepstack(self) -> int:
        """Further features of each token, of which number j is added after layer j."""
        return 0

    @abstractmethod
    def encode(self, modules: Any, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        """[visual tokens, (1 + deepstack) × hidden]"""

    @abstractmethod
    def blank(self) -> tuple[tuple[int, ...], Grid]:
        """The shape of the smallest input, which gives one token."""

    @abstractmethod
    def _shrink(self, vision_config: Any, hidden_size: int) -> None: ...

    def shrunk(self, hidden_size: int) -> Self:
        config = copy.deepcopy(self.config)
        config.text_config.hidden_size = hidden_size
        config.vision_config.hidden_size = config.vision_config.intermediate_size = 32
        self._shrink(config.vision_config, hidden_size)
        return replace(self, config=config)

    def build(self) -> dict[str, nn.Module]:
        """With parameters on the meta device, and buffers that have their values."""
        from transformers import AutoModel

        config = copy.deepcopy(self.config)
        config.text_config.num_hidden_layers = 0  # the decoder is Plait's
        config.vision_config.attention_dropout = 0.0

        def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
            return nn.Parameter(parameter.to("meta"))

        with nn.modules.module.register_module_parameter_registration_hook(on_meta):
            model = AutoModel.from_config(config, attn_implementation="sdpa", dtype=torch.float32)
        return {name: model.get_submodule(name) for name in self.modules}


class QwenVision(VisionSpec):
    """Takes the patches of all images and videos as one stream."""

    modules = ("visual",)
    aligner = ("visual.merger.", "visual.deepstack_merger_list.")

    @property
    def deepstack(self) -> int:
        if not self.config.model_type.startswith("qwen3_vl"):
            return 0
        return len(self.config.vision_config.deepstack_visual_indexes)

    def encode(self, modules: Any, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        merge = self.config.vision_config.spatial_merge_size
        patches = torch.tensor(grids) * torch.tensor([1, merge, merge])
        output = modules.visual(pixels, grid_thw=patches.to(pixels.device), return_dict=True)
        deep = output.deepstack_features if self.deepstack else ()
        return torch.cat([output.pooler_output, *deep], dim=1)

    def blank(self) -> tuple[tuple[int, ...], Grid]:
        vision = self.config.vision_config
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        return (vision.spatial_merge_size**2, width), (1, 1, 1)

    def _shrink(self, vision_config: Any, hidden_size: int) -> None:
        vision_config.deepstack_visual_indexes = list(range(self.deepstack))
        vision_config.depth, vision_config.num_heads = max(self.deepstack, 1), 2
        vision_config.out_hidden_size = hidden_size


class IdeficsVision(VisionSpec):
    """Takes square tiles."""

    modules = ("vision_model", "connector")
    aligner = ("connector.",)

    def encode(self, modules: Any, pixels: Tensor, grids: Sequence[Grid]) -> Tensor:
        states = modules.vision_model(pixel_values=pixels, return_dict=True).last_hidden_state
        return modules.connector(states).flatten(0, 1)

    def blank(self) -> tuple[tuple[int, ...], Grid]:
        vision = self.config.vision_config
        side = vision.patch_size * self.config.scale_factor
        return (1, vision.num_channels, side, side), (1, 1, 1)

    def _shrink(self, vision_config: Any, hidden_size: int) -> None:
        vision_config.num_hidden_layers, vision_config.num_attention_heads = 1, 2
