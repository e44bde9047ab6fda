"""Writes folders that transformers and PEFT load."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from plait.checkpoint import mtp, peft, side_files
from plait.checkpoint.files import Checksums, PendingTensor, in_files, write_json, write_tensors
from plait.checkpoint.source import ModelSource
from plait.checkpoint.weights import WEIGHT_FILES
from plait.models.blueprint import MTP
from plait.models.names import Link
from plait.parallel.collectives import Group
from plait.parallel.sharding import TensorSource

_FLOATS = ("float32", "bfloat16", "float16")


@dataclass
class Exporter:
    """Starts from the source's own files, so that all that training left alone is kept."""

    source: ModelSource
    dtype_name: str | None  # None: each tensor keeps the source's dtype
    max_file_bytes: int
    chat_template: str | None = None  # None: the source's
    ranks: Group = field(default_factory=Group)  # they divide the files among them

    def __post_init__(self) -> None:
        if self.ranks.rank == 0:
            source, template = self.source, self.chat_template
            self._model_files = side_files.for_model(source, self.dtype_name, template)
            if source.blueprint.lora is not None:
                self._adapter_files = side_files.for_adapter(source, template)

    def write_model(self, folder: Path, weights: TensorSource) -> Checksums:
        """With an adapter among `weights`, it is merged in."""
        source = self.source
        if source.blueprint.lora is not None:
            weights = peft.MergedWeights(weights, source.blueprint)
        tensors = [self._pending(link, weights, self._dtype_of(link)) for link in source.links]
        for unused in map(source.stored.__getitem__, source.unused_tensors):
            tensors.append(PendingTensor(unused.name, unused.shape, unused.dtype, unused.read))

        files = _name_files(list(in_files(tensors, self.max_file_bytes)))
        mine = list(files)[self.ranks.rank :: self.ranks.size]
        written = {folder / name: write_tensors(folder / name, files[name]) for name in mine}
        if self.ranks.rank > 0:
            return written
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.bytes for tensor in tensors)},
                "weight_map": {t.name: name for name, content in files.items() for t in content},
            }
            write_json(folder / f"{WEIGHT_FILES[0]}.index.json", index)
        side_files.write(folder, self._model_files)
        return written

    def write_adapter(self, folder: Path, weights: TensorSource) -> Checksums:
        """In one file, since PEFT reads no shards."""
        if self.ranks.rank > 0:
            return {}
        source = self.source
        tensors = []
        for link in peft.in_peft_files(source.blueprint.adapter_tensors):
            given = source.adapter and source.adapter.stored[link.name].dtype
            tensors.append(self._pending(link, weights, self._dtype or given or torch.float32))
        config = peft.adapter_config(source.blueprint, source.name, source.revision)
        write_json(folder / peft.CONFIG_FILE, config)
        side_files.write(folder, self._adapter_files)
        files = {folder / peft.WEIGHT_FILES[0]: tensors}
        if heads := [link for link in source.links if link.parts[0].startswith(MTP)]:
            dtype = self._dtype or torch.float32
            files[folder / mtp.ADAPTER_FILE] = [self._pending(h, weights, dtype) for h in heads]
        return {path: write_tensors(path, content) for path, content in files.items()}

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype_name) if self.dtype_name else None

    def _dtype_of(self, link: Link) -> torch.dtype:
        if self.source.base is not None and self._dtype is None:
            stored = self.source.stored.get(link.name)
            return stored.dtype if stored else self.source.base.dtype(link.parts[0])
        if self.source.blueprint.parameters[link.parts[0]].is_buffer:
            return torch.float32  # an expert bias moves in steps too small for a narrower dtype
        named = self.source.config.get("dtype") or self.source.config.get("torch_dtype")
        return self._dtype or getattr(torch, named if named in _FLOATS else "float32")

    def _pending(self, link: Link, weights: TensorSource, dtype: torch.dtype) -> PendingTensor:
        shapes = self.source.blueprint.shapes
        read = partial(link.read, weights, shapes)
        return PendingTensor(link.name, link.shape(shapes), dtype, read)


def _name_files(files: list[list[PendingTensor]]) -> dict[str, list[PendingTensor]]:
    if len(files) == 1:
        return {WEIGHT_FILES[0]: files[0]}
    return {
        f"model-{number:05}-of-{len(files):05}.safetensors": content
        for number, content in enumerate(files, 1)
    }
