"""An export's small files: the config, the tokenizer and the like."""

from pathlib import Path
from typing import Any

from plait.checkpoint import hub, reshaping
from plait.checkpoint.files import json_bytes, read_bytes, read_json
from plait.checkpoint.source import ModelSource

# Contents by name. They are held in memory, since the source's folder may not outlast a run.
SideFiles = dict[str, bytes]


def for_model(source: ModelSource, dtype_name: str | None, template: str | None) -> SideFiles:
    files = _read(source.side_files, template) | source.added_files
    config_path = source.side_files["config.json"]
    if (config := _config(source, dtype_name)) != read_json(config_path):
        files["config.json"] = json_bytes(config)
    if source.tokenizer_folder != config_path.parent:
        files |= _with_tokenizer_class(source.tokenizer_folder)
    return files


def for_adapter(source: ModelSource, template: str | None) -> SideFiles:
    paths = hub.matching_files(source.tokenizer_folder, hub.TOKENIZER_FILES)
    changes = {reshaping.ADAPTER_FILE: json_bytes(source.changes)} if source.changes else {}
    return _read(paths, template) | _with_tokenizer_class(source.tokenizer_folder) | changes


def write(folder: Path, files: SideFiles) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _read(paths: dict[str, Path], template: str | None) -> SideFiles:
    files = {name: read_bytes(path) for name, path in paths.items()}
    return files if template is None else files | {"chat_template.jinja": template.encode()}


def _config(source: ModelSource, dtype_name: str | None) -> dict[str, Any]:
    config = dict(source.config)
    if source.base is None and not config.get("architectures"):
        config["architectures"] = [source.blueprint.family.architecture]
    if dtype_name is not None:
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
        config |= dict.fromkeys(keys, dtype_name)
    return config


def _with_tokenizer_class(folder: Path) -> SideFiles:
    """Some tokenizers leave their class to the config.json beside them, which is not exported."""
    path = folder / "tokenizer_config.json"
    if not (path.exists() and (folder / "config.json").exists()):
        return {}
    if (config := read_json(path)).get("tokenizer_class"):
        return {}
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return {path.name: json_bytes(config | {"tokenizer_class": type(tokenizer).__name__})}
