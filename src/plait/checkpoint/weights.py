"""A Hugging Face folder's tensors, read under Plait's parameter names."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from plait.checkpoint.files import StoredTensor, list_tensors, read_json
from plait.errors import UserError
from plait.models.blueprint import EMBEDDING, Blueprint
from plait.models.names import Link, Shapes
from plait.parallel.sharding import Box

Stored = Mapping[str, StoredTensor]

# In order of preference: the single file, whose name with `.index.json` lists the shards.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OTHER_WEIGHTS = (
    "*.safetensors*",
    "*.bin",
    "*.pt",
    "*.pth",
    "*.gguf",
    "*.h5",
    "*.onnx",
    "*.msgpack",
)


def find_weights(folder: Path) -> Stored | None:
    """None if the folder has no weights of any kind."""
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return list_tensors(folder / name)
        if (index := folder / f"{name}.index.json").exists():
            files = sorted(set(read_json(index).get("weight_map", {}).values()))
            return {name: t for file in files for name, t in list_tensors(folder / file).items()}
    for pattern in _OTHER_WEIGHTS:
        for path in folder.glob(pattern):
            raise UserError(
                f"{folder} has {path.name}, but no {WEIGHT_FILES[0]} or index of shards. "
                "To start from random weights, add --from_scratch true."
            )
    return None


class LinkedTensors:
    """A TensorSource over stored tensors. Each link's name is the one in the file."""

    def __init__(self, stored: Stored, links: Iterable[Link], shapes: Shapes) -> None:
        self._stored, self._shapes = stored, shapes
        # By parameter, then by expert; under None if one tensor holds it all.
        self._links: dict[str, dict[int | None, Link]] = defaultdict(dict)
        for link in links:
            tensor, expected = stored[link.name], link.shape(shapes)
            if tensor.shape != expected:
                raise UserError(
                    f"{tensor.path}: {link.name} has the shape {list(tensor.shape)}, but the "
                    f"model's config asks for {list(expected)}."
                )
            if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
                raise UserError(f"{tensor.path}: {link.name} is quantised, as {tensor.dtype}.")
            for part in link.parts:
                self._links[part].setdefault(link.expert, link)

    def __contains__(self, name: str) -> bool:
        return name in self._links

    def read(self, name: str, box: Box) -> Tensor:
        links = self._links[name]
        if None in links:
            return self._cut(links[None], name, box)
        experts = range(box[0].start, box[0].stop)
        return torch.cat([self._cut(links[expert], name, box) for expert in experts])

    def dtype(self, name: str) -> torch.dtype:
        """A new parameter takes the embedding's."""
        links = self._links.get(name) or self._links[EMBEDDING]
        return self._stored[next(iter(links.values())).name].dtype

    def _cut(self, link: Link, name: str, box: Box) -> Tensor:
        return link.cut(self._stored[link.name].read, name, box, self._shapes)


def spell_like_files(link: Link, blueprint: Blueprint, stored: Stored) -> list[Link]:
    """A tensor as these files hold it or, if they lack it, as the family's files usually do."""
    family, shapes = blueprint.family, blueprint.shapes
    for spelling in family.spellings(link, shapes):
        for prefix in ("", family.base_prefix):
            if spelling[0].name.removeprefix(prefix) in stored:
                found = (replace(part, name=part.name.removeprefix(prefix)) for part in spelling)
                return [_turned_like_file(part, shapes, stored) for part in found]
    return family.in_files(link, shapes)


def _turned_like_file(link: Link, shapes: Shapes, stored: Stored) -> Link:
    """Some files hold stacked experts transposed. As in transformers, only the shape tells."""
    if not link.is_experts or link.expert is not None:
        return link
    turned = replace(link, arrangement="transposed")
    return turned if link.shape(shapes) != stored[link.name].shape == turned.shape(shapes) else link


def stored_links(blueprint: Blueprint, stored: Stored) -> list[Link]:
    """The model's tensors that the files have, under their names there."""
    spelt = (spell_like_files(link, blueprint, stored) for link in blueprint.model_tensors)
    return [link for links in spelt for link in links if link.name in stored]


def check_complete(blueprint: Blueprint, stored: Stored, folder: Path) -> None:
    spelt = [spell_like_files(link, blueprint, stored) for link in blueprint.model_tensors]
    links = [link for spelling in spelt for link in spelling]
    found = {(link.parts, link.expert) for link in links if link.name in stored}
    if missing := [link.name for link in links if (link.parts, link.expert) not in found]:
        raise UserError(
            f"{folder}: the weights lack {len(missing)} of the tensors that config.json asks for, "
            f"such as {missing[0]}."
        )


def tied_copies_differ(stored: Stored, links: Sequence[Link]) -> bool:
    copies = [stored[link.name] for link in links if link.parts == (EMBEDDING,)]
    return len(copies) > 1 and not torch.equal(copies[0].read(), copies[1].read())
