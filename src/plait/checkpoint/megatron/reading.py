"""Shows a Megatron checkpoint as if it were a Hugging Face folder's tensors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plait.checkpoint import mtp
from plait.checkpoint.files import StoredTensor, list_tensors
from plait.checkpoint.megatron import arguments, chunks, folder, names
from plait.checkpoint.megatron.chunks import ChunkedTensor
from plait.checkpoint.megatron.names import EXPERTS, MTP_BLOCK, Entry
from plait.checkpoint.weights import Stored
from plait.errors import UserError
from plait.models.blueprint import Blueprint
from plait.models.names import Link, Shapes
from plait.parallel.sharding import Box, overlap, shape_of, whole

_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_REMEDY = "Give --model the config that this checkpoint was made from."


@dataclass(frozen=True)
class MegatronModel:
    path: Path  # as the user named it
    stored: Stored
    notes: tuple[str, ...]  # for the user, on what is left out or differs


def open_checkpoint(root: Path, blueprint: Blueprint, config: Mapping[str, Any]) -> MegatronModel:
    """Tensors outside the model keep Megatron's names, and count as unused."""
    names.check_supported(blueprint)
    path = folder.find_iteration(root)
    everything, objects = chunks.read_index(path)
    described = arguments.describe(blueprint.spec, config)
    arguments.check_agreement(folder.read_common(path, objects), described, path)
    tensors = {
        name.replace(".mtp_model_layer.", f".{MTP_BLOCK}"): tensor
        for name, tensor in everything.items()
        if not _OPTIMIZER.match(name) and not name.endswith("_extra_state")
    }
    chunks.check_whole(tensors.values())

    blueprint = _as_saved(blueprint, tensors)
    parameters = _Parameters(blueprint, tensors, path)
    stored: dict[str, StoredTensor] = {n: tensors[n] for n in tensors.keys() - parameters.used}
    if foreign := sorted(name for name in stored if name.startswith(("decoder.", "embedding."))):
        raise UserError(f"{path} has {foreign[0]}, which --model's config lacks. {_REMEDY}")
    if (path / folder.CARRIED_FILE).exists():
        stored |= list_tensors(path / folder.CARRIED_FILE)
    for link in _links(blueprint):
        shape, dtype = link.shape(blueprint.shapes), parameters.dtype(link)
        stored[link.name] = _Linked(path, link.name, shape, dtype, link, parameters)

    notes = arguments.caveats(blueprint.spec)
    if any(map(_OPTIMIZER.match, everything)):
        notes.append("Megatron's optimizer state is not read")
    if rows := parameters.padding_rows:
        size = blueprint.spec.vocab_size
        notes.append(f"the {rows} rows beyond the vocab_size of {size} are left out as padding")
    return MegatronModel(root, stored, tuple(notes))


def _as_saved(blueprint: Blueprint, tensors: Mapping[str, ChunkedTensor]) -> Blueprint:
    """With the output layer and the MTP heads that the checkpoint has, whatever the config says."""
    if "output_layer.weight" in tensors:
        blueprint = blueprint.untied()
    heads = 0
    while f"mtp.layers.{heads}.enorm.weight" in tensors:
        heads += 1
    return mtp.with_heads(blueprint, heads, shared=False)


def _links(blueprint: Blueprint) -> list[Link]:
    spelt = (blueprint.family.in_files(t, blueprint.shapes) for t in blueprint.distinct_tensors)
    return [*(link for links in spelt for link in links), *mtp.repeated_links(blueprint, {})]


@dataclass(frozen=True)
class _Place:
    """Where one layer's or one expert's entry lies."""

    entry: Entry
    tensor: ChunkedTensor
    slot: tuple[int, ...]  # on the leading axes


class _Parameters:
    """Plait's parameters within Megatron's tensors."""

    def __init__(
        self, blueprint: Blueprint, tensors: Mapping[str, ChunkedTensor], path: Path
    ) -> None:
        self.shapes: Shapes = blueprint.shapes
        self.used: set[str] = set()
        self.padding_rows = 0
        self._tensors, self._layers = tensors, len(blueprint.spec.layers)
        self._places: dict[tuple[str, int | None], _Place] = {}  # by parameter and expert
        wanted: dict[tuple[str, int | None], names.Entry] = {}
        for entry in names.entries(blueprint):
            for expert in range(self.shapes[entry.parts[0]][0]) if entry.is_experts else [None]:
                wanted |= {(part, expert): entry for part in entry.parts}
                for place in self._find(entry, expert):
                    self._places |= {(part, expert): place for part in place.entry.parts}
        for key, entry in wanted.items():
            if key not in self._places:
                raise UserError(f"{path} lacks {entry.key(stacked=False)}. {_REMEDY}")

    def dtype(self, link: Link) -> torch.dtype:
        expert = (link.expert or 0) if link.is_experts else None
        return self._places[link.parts[0], expert].tensor.dtype

    def read(self, name: str, box: Box) -> Tensor:
        if (name, None) in self._places:
            return self._read(name, None, box)
        return torch.stack([self._read(name, e, box[1:]) for e in range(box[0].start, box[0].stop)])

    def _read(self, name: str, expert: int | None, box: Box) -> Tensor:
        place = self._places[name, expert]
        slot = tuple(slice(index, index + 1) for index in place.slot)
        runs = place.entry.runs(name, box[0], self.shapes)
        pieces = [place.tensor.read((*slot, run, *box[1:])).flatten(0, len(slot)) for run in runs]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _find(self, entry: Entry, expert: int | None) -> Iterator[_Place]:
        for piece, key, slot, stack in self._spellings(entry, expert):
            if (tensor := self._tensors.get(key)) is None:
                continue
            expected = (*stack, *piece.shape(self.shapes))
            if entry.is_vocabulary and tensor.shape[:1] > expected[:1]:
                self.padding_rows = tensor.shape[0] - expected[0]
                expected = (tensor.shape[0], *expected[1:])
            if tensor.shape != expected:
                raise UserError(
                    f"{tensor.path}: {key} has the shape {list(tensor.shape)}, but --model's "
                    f"config asks for {list(expected)}. {_REMEDY}"
                )
            self.used.add(key)
            yield _Place(piece, tensor, slot)

    def _spellings(
        self, entry: Entry, expert: int | None
    ) -> Iterator[tuple[Entry, str, tuple[int, ...], tuple[int, ...]]]:
        """Each way that Megatron may have saved it: what, the key, the slot and the stack."""
        key = entry.key(stacked=False)
        slot, stack = ((), ()) if expert is None else ((expert,), self.shapes[entry.parts[0]][:1])
        yield entry, key, slot, stack
        if entry.layer is not None:
            yield entry, entry.key(stacked=True), (entry.layer, *slot), (self._layers, *stack)
        # With `singleton_local_shards`, each expert and each half of fc1 has a key of its own.
        key = key.replace(EXPERTS, f"{EXPERTS}{expert}.")
        if len(entry.parts) == 2:
            for part, suffix in zip(entry.parts, ("_w", "_v"), strict=True):
                yield replace(entry, parts=(part,)), key + suffix, (), ()
        elif expert is not None:
            yield entry, key, (), ()


@dataclass(frozen=True)
class _Linked(StoredTensor):
    """One of transformers' tensors, put together from the parameters that it consists of."""

    link: Link
    parameters: _Parameters = field(repr=False)

    def read(self, box: Box | None = None) -> Tensor:
        box = box or whole(self.shape)
        if 0 in shape_of(box):
            return torch.empty(shape_of(box), dtype=self.dtype)
        if self.link.arrangement == "transposed":
            return self._read_stacked(box[::-1]).t()
        if (expert := self.link.expert) is not None:
            return self._read_stacked((slice(expert, expert + 1), *box))[0]
        return self._read_stacked(box)

    def _read_stacked(self, box: Box) -> Tensor:
        axis, pieces = max(len(box) - 2, 0), []
        for part in self.link.parts:
            shape = self.parameters.shapes[part]
            if (shared := overlap(box, whole(shape))) is not None:
                pieces.append(self.parameters.read(part, shared))
            rows = slice(box[axis].start - shape[axis], box[axis].stop - shape[axis])
            box = (*box[:axis], rows, *box[axis + 1 :])
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
