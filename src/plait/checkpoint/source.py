"""Opens what --model names: its config, its files, and any adapter. No weight is loaded here."""

import hashlib
import json
import runpy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from plait.checkpoint import fp8, hub, mtp, peft, reshaping
from plait.checkpoint.files import read_json
from plait.checkpoint.megatron.folder import is_checkpoint as is_megatron
from plait.checkpoint.megatron.reading import MegatronModel, open_checkpoint
from plait.checkpoint.weights import (
    WEIGHT_FILES,
    LinkedTensors,
    Stored,
    check_complete,
    find_weights,
    stored_links,
    tied_copies_differ,
)
from plait.config.experts import MtpSettings
from plait.config.model import ModelSettings
from plait.errors import UserError
from plait.models.blueprint import EMBEDDING, HEAD, Blueprint
from plait.models.families import family_of
from plait.models.initial import RandomWeights
from plait.models.names import Link
from plait.parallel.sharding import FirstOf, TensorSource

_SIDE_FILES = (*hub.MODEL_FILES, *hub.TOKENIZER_FILES)


@dataclass(frozen=True)
class ModelSource:
    name: str  # of the base model, as an adapter refers to it
    revision: str | None
    config: dict[str, Any]  # config.json, as an export has it
    blueprint: Blueprint
    side_files: dict[str, Path]  # by their names in an export
    tokenizer_folder: Path
    stored: Stored  # empty when the weights are random
    links: list[Link]  # the model's tensors, under their names in an export
    base: LinkedTensors | None
    adapter: peft.Adapter | None = None
    heads: LinkedTensors | None = None  # the MTP heads that are not new
    megatron: MegatronModel | None = None  # if the weights are not those that `name` refers to
    changes: dict[str, Any] = field(default_factory=dict)  # of `config`, from the base model's
    added_files: dict[str, bytes] = field(default_factory=dict)  # to a whole model's export
    has_new_tokens: bool = False
    scratch: object = None  # keeps a temporary tokenizer folder alive

    @property
    def tuned_folder(self) -> Path:
        """The adapter's folder, or else that of the model's weights."""
        if self.megatron and not self.adapter:
            return self.megatron.path
        return self.adapter.folder if self.adapter else self.side_files["config.json"].parent

    @property
    def unused_tensors(self) -> list[str]:
        return sorted(self.stored.keys() - {link.name for link in self.links})

    @property
    def new_heads(self) -> list[int]:
        """The MTP heads that start from random weights, counted from 1."""
        heads = range(self.blueprint.spec.mtp_heads)
        return [head + 1 for head in heads if f"mtp.{head}.norm.weight" not in (self.heads or ())]

    def weights(self, seed: int = 0) -> TensorSource:
        """Each parameter from the adapter, else from the model's files, else at random."""
        adapter = self.adapter.tensors(self.blueprint) if self.adapter else None
        sources = (adapter, self.heads, self.base, RandomWeights(self.blueprint.parameters, seed))
        return FirstOf([source for source in sources if source is not None])

    def fingerprint(self) -> str:
        """Of the config and a corner of each tensor, so that the files may move but not change."""
        digest = hashlib.sha256(json.dumps(self.config, sort_keys=True).encode())
        for stored in (self.stored, self.adapter.stored if self.adapter else {}):
            for name, tensor in sorted(stored.items()):
                corner = tuple(slice(0, min(length, 16)) for length in tensor.shape)
                digest.update(name.encode() + tensor.read(corner).double().numpy().tobytes())
        return digest.hexdigest()

    def require_weights(self) -> None:
        if self.base is None:
            raise UserError(f"--model {self.name} has a config but no weights.")


def open_model(settings: ModelSettings, *, with_weights: bool = True) -> ModelSource:
    for plugin in settings.external_plugins:
        _run_plugin(Path(plugin).resolve())
    name, revision = settings.model, settings.model_revision
    if revision is not None and hub.is_local(name):
        raise UserError(f"--model_revision is for hub models, and {name} is on this machine.")
    folder = hub.locate("--model", name, (*_SIDE_FILES, peft.CONFIG_FILE), revision)

    adapter = None
    if _is_adapter(folder):
        if settings.adapters:
            raise UserError(f"--model {name} is an adapter already: leave out --adapters.")
        adapter = _open_adapter("--model", name, revision)
        name, revision = _base_of(adapter)
        folder = hub.locate("The adapter's base model", name, _SIDE_FILES, revision)
    elif settings.adapters:
        adapter = _open_adapter("--adapters", settings.adapters[0], None)

    source = _open_base(name, revision, folder, with_weights, settings.mcore_model)
    if adapter is not None:
        source = _with_adapter(source, adapter)
    source = _with_mtp(source, settings)
    if settings.tokenizer is not None:
        patterns = ("config.json", *hub.TOKENIZER_FILES)
        source = with_tokenizer(source, hub.locate("--tokenizer", settings.tokenizer, patterns))
    return source


@cache
def _run_plugin(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"--external_plugins {path}: no such file.")
    runpy.run_path(str(path))


def _is_adapter(folder: Path) -> bool:
    return (folder / peft.CONFIG_FILE).exists() and not (folder / "config.json").exists()


def _open_adapter(flag: str, name: str, revision: str | None) -> peft.Adapter:
    patterns = (
        peft.CONFIG_FILE,
        *peft.WEIGHT_FILES,
        mtp.ADAPTER_FILE,
        reshaping.ADAPTER_FILE,
        *hub.TOKENIZER_FILES,
    )
    return peft.Adapter.open(hub.locate(flag, name, patterns, revision))


def _base_of(adapter: peft.Adapter) -> tuple[str, str | None]:
    name = adapter.config.get("base_model_name_or_path")
    if not name or (Path(name).is_absolute() and not hub.is_local(name)):
        raise UserError(
            f"{adapter.folder} is an adapter whose base model, {name}, is not here. "
            f"Give --model BASE --adapters {adapter.folder}."
        )
    return name, adapter.config.get("revision")


def _open_base(
    name: str, revision: str | None, path: Path, with_weights: bool, mcore_model: str | None
) -> ModelSource:
    folder, config_path = (path.parent, path) if path.is_file() else (path, path / "config.json")
    if not config_path.exists():
        checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime)
        hint = f" Did you mean {checkpoints[-1]}?" if checkpoints else ""
        hint = " Give a Megatron checkpoint as --mcore_model." if is_megatron(folder) else hint
        raise UserError(f"--model {name} has no config.json.{hint}")
    if config_path.suffix != ".json":
        raise UserError(f"--model {name}: expected a model's folder, or a config.json.")
    config = read_json(config_path)
    blueprint = _translate(config, config_path)

    stored, megatron = None, None
    if with_weights and mcore_model is not None:
        megatron = open_checkpoint(Path(mcore_model), blueprint, config)
        stored = megatron.stored
    elif with_weights and path.is_dir():
        stored = _fetch_weights(name, revision, folder)
        if stored is None and is_megatron(folder):
            raise UserError(f"--model {name} has Megatron's weights: add --mcore_model {name}.")
    if stored is None:
        tensors, shapes = blueprint.distinct_tensors, blueprint.shapes
        links = [link for tensor in tensors for link in blueprint.family.in_files(tensor, shapes)]
    else:
        if (block := fp8.block_shape(config)) is not None:
            stored = fp8.dequantised(stored, block)
        links = stored_links(blueprint, stored)
        if tied_copies_differ(stored, links):  # transformers leaves such weights untied too
            blueprint = blueprint.untied()
            links = stored_links(blueprint, stored)
        check_complete(blueprint, stored, folder)
    return ModelSource(
        name=str(path.resolve()) if hub.is_local(name) else name,
        revision=revision,
        config={key: value for key, value in config.items() if key != "quantization_config"},
        blueprint=blueprint,
        side_files=hub.matching_files(folder, _SIDE_FILES) | {"config.json": config_path},
        tokenizer_folder=folder,
        stored=stored or {},
        links=links,
        base=None if stored is None else LinkedTensors(stored, links, blueprint.shapes),
        megatron=megatron,
    )


def _translate(config: dict[str, Any], path: Path) -> Blueprint:
    from transformers import CONFIG_MAPPING

    try:
        family = family_of(config.get("model_type"))
        fp8.block_shape(config)  # refuses other quantisations before anything is downloaded
        adapted = family.adapt_config(json.loads(json.dumps(config)))
        adapted["model_type"] = family.config_type
        try:
            parsed = CONFIG_MAPPING[family.config_type].from_dict(adapted)
        except Exception as error:  # its validators raise many kinds
            raise UserError(f"transformers refuses it: {' '.join(str(error).split())}") from None
        return Blueprint(family, reshaping.with_head_of(family.translate(parsed), config))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _fetch_weights(name: str, revision: str | None, folder: Path) -> Stored | None:
    if hub.is_local(name):
        return find_weights(folder)
    for single in WEIGHT_FILES:
        index = f"{single}.index.json"
        folder = hub.locate("--model", name, (single, index), revision)
        if (folder / index).exists():
            shards = sorted(set(read_json(folder / index).get("weight_map", {}).values()))
            hub.locate("--model", name, shards, revision)
        if (folder / single).exists() or (folder / index).exists():
            return find_weights(folder)
    raise UserError(f"--model {name} has no weights. For random ones, add --from_scratch true.")


def _with_adapter(source: ModelSource, adapter: peft.Adapter) -> ModelSource:
    source.require_weights()
    if (path := adapter.folder / reshaping.ADAPTER_FILE).exists():
        source = reshaping.changed(source, read_json(path))
    blueprint = adapter.fit(source.blueprint, dropout=0.0)
    adapter.tensors(blueprint)  # checks the shapes
    if source.blueprint.spec.tied and not blueprint.spec.tied:
        source = _untie(source, blueprint)
    source = replace(source, blueprint=blueprint, adapter=adapter)
    if (adapter.folder / "tokenizer_config.json").exists():
        return with_tokenizer(source, adapter.folder)
    return source


def _untie(source: ModelSource, untied: Blueprint) -> ModelSource:
    """Both matrices start from the stored one, and an export holds both."""
    stored_name = next(link.name for link in source.links if link.parts == (EMBEDDING,))
    others = [link for link in source.links if link.parts != (EMBEDDING,)]
    pair = [link for link in untied.model_tensors if link.parts in ((EMBEDDING,), (HEAD,))]
    reads = [*others, *(replace(link, name=stored_name) for link in pair)]
    names = {link.parts: link.name for link in stored_links(untied, source.stored)}
    return replace(
        source,
        config=source.config | {"tie_word_embeddings": False},
        links=[*others, *(replace(link, name=names.get(link.parts, link.name)) for link in pair)],
        base=LinkedTensors(source.stored, reads, untied.shapes),
    )


def _with_mtp(source: ModelSource, settings: ModelSettings) -> ModelSource:
    """Heads that the flags do not ask for are only carried along, unless an adapter has them."""
    beside_adapter = source.adapter.mtp_heads if source.adapter else {}
    depth, shared = 0, False
    if isinstance(settings, MtpSettings):
        depth, shared = settings.mtp_num_layers or 0, settings.mtp_shared_weights
    adapted = mtp.count_heads(source.blueprint, beside_adapter)
    blueprint = mtp.with_heads(source.blueprint, depth or adapted, shared)
    if blueprint.spec.mtp_heads < adapted:
        raise UserError(f"The adapter has {adapted} MTP heads, and the flags ask for fewer.")
    if not blueprint.spec.mtp_depth:
        return source

    stored = {**source.stored, **beside_adapter}
    links = mtp.head_links(blueprint, stored)
    heads = LinkedTensors(stored, [link for link in links if link.name in stored], blueprint.shapes)
    config = source.config
    if blueprint.family.stores_mtp_as_layers:
        count = max(blueprint.spec.mtp_heads, mtp.count_heads(blueprint, stored))
        config = config | {"num_nextn_predict_layers": count}
    links = [*source.links, *links, *mtp.repeated_links(blueprint, source.stored)]
    return replace(source, blueprint=blueprint, config=config, links=links, heads=heads)


def with_tokenizer(source: ModelSource, folder: Path) -> ModelSource:
    replaced = hub.matching_files(source.tokenizer_folder, hub.TOKENIZER_FILES)
    kept = {name: path for name, path in source.side_files.items() if name not in replaced}
    side_files = kept | hub.matching_files(folder, hub.TOKENIZER_FILES)
    return replace(source, side_files=side_files, tokenizer_folder=folder)
