"""Writes folders that transformers and PEFT load."""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from plait.checkpoint import hub, peft
from plait.checkpoint.files import PendingTensor, in_files, read_json, write_json, write_tensors
from plait.checkpoint.source import ModelSource
from plait.checkpoint.weights import WEIGHT_FILES
from plait.models.names import Link
from plait.parallel.collectives import Group
from plait.parallel.sharding import TensorSource, whole

_MAX_FILE_BYTES = 5 * 10**9
_FLOATS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Exporter:
    """Starts from the source's own files, so that all that training left alone is kept."""

    source: ModelSource
    dtype_name: str | None = None  # None: each tensor keeps the source's dtype
    chat_template: str | None = None  # None: the source's
    ranks: Group = field(default_factory=Group)  # they divide the files among them

    def write_model(self, folder: Path, weights: TensorSource) -> None:
        """With an adapter among `weights`, it is merged in."""
        source = self.source
        if source.blueprint.lora is not None:
            weights = peft.MergedWeights(weights, source.blueprint)
        tensors = [self._pending(link, weights, self._dtype_of(link)) for link in source.links]
        for unused in map(source.stored.__getitem__, source.unused_tensors):
            tensors.append(PendingTensor(unused.name, unused.shape, unused.dtype, unused.read))

        files = _name_files(list(in_files(tensors, _MAX_FILE_BYTES)))
        for name in list(files)[self.ranks.rank :: self.ranks.size]:
            write_tensors(folder / name, files[name])
        if self.ranks.rank > 0:
            return
        if len(files) > 1:
            index = {
                "metadata": {"total_size": sum(tensor.bytes for tensor in tensors)},
                "weight_map": {t.name: name for name, content in files.items() for t in content},
            }
            write_json(folder / f"{WEIGHT_FILES[0]}.index.json", index)
        self._copy_side_files(folder, source.side_files)
        if (config := self._config()) != read_json(folder / "config.json"):
            write_json(folder / "config.json", config)

    def write_adapter(self, folder: Path, weights: TensorSource) -> None:
        if self.ranks.rank > 0:
            return
        source = self.source
        tensors = []
        for link in peft.in_peft_files(source.blueprint.adapter_tensors):
            given = source.adapter and source.adapter.stored[link.name].dtype
            tensors.append(self._pending(link, weights, self._dtype or given or torch.float32))
        write_tensors(folder / peft.WEIGHT_FILES[0], tensors)
        config = peft.adapter_config(source.blueprint, source.name, source.revision)
        write_json(folder / peft.CONFIG_FILE, config)
        self._copy_side_files(
            folder, hub.matching_files(source.tokenizer_folder, hub.TOKENIZER_FILES)
        )
        self._name_tokenizer_class(folder)

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype_name) if self.dtype_name else None

    def _dtype_of(self, link: Link) -> torch.dtype:
        if self.source.base is not None:
            stored = self.source.stored.get(link.name)
            return self._dtype or (
                stored.dtype if stored else self.source.base.dtype(link.parts[0])
            )
        named = self.source.config.get("dtype") or self.source.config.get("torch_dtype")
        return self._dtype or getattr(torch, named if named in _FLOATS else "float32")

    def _pending(self, link: Link, weights: TensorSource, dtype: torch.dtype) -> PendingTensor:
        shapes = self.source.blueprint.shapes

        def fetch(part: str) -> Tensor:
            return weights.read(part, whole(shapes[part]))

        return PendingTensor(link.name, link.shape(shapes), dtype, partial(link.join, fetch))

    def _config(self) -> dict[str, Any]:
        config = dict(self.source.config)
        if self.source.base is None and not config.get("architectures"):
            config["architectures"] = [self.source.blueprint.family.architecture]
        if self.dtype_name is not None:
            keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
            config |= dict.fromkeys(keys, self.dtype_name)
        return config

    def _copy_side_files(self, folder: Path, files: dict[str, Path]) -> None:
        for name, path in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
        if self.chat_template is not None:
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        if self.source.tokenizer_folder != self.source.side_files["config.json"].parent:
            self._name_tokenizer_class(folder)

    def _name_tokenizer_class(self, folder: Path) -> None:
        """Some tokenizers leave their class to the config.json beside them, which is not here."""
        path, beside = (
            folder / "tokenizer_config.json",
            self.source.tokenizer_folder / "config.json",
        )
        if not (path.exists() and beside.exists()) or read_json(path).get("tokenizer_class"):
            return
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(beside.parent, trust_remote_code=False)
        write_json(path, read_json(path) | {"tokenizer_class": type(tokenizer).__name__})


def _name_files(files: list[list[PendingTensor]]) -> dict[str, list[PendingTensor]]:
    if len(files) == 1:
        return {WEIGHT_FILES[0]: files[0]}
    return {
        f"model-{number:05}-of-{len(files):05}.safetensors": content
        for number, content in enumerate(files, 1)
    }
