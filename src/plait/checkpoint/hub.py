"""Finds the folder behind a name: on this machine, or downloaded from the hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from plait.errors import UserError

TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenization_*.py",
    "tokenizer*",
    "vocab.*",
    "*.model",
    "*.tiktoken",
)
# With the tokenizer's, the files that travel from a model to its exports.
MODEL_FILES = (
    "config.json",
    "configuration_*.py",
    "generation_config.json",
    "modeling_*.py",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    "LICENSE*",
    "NOTICE*",
    "*processor_config.json",
)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_local(name: str) -> bool:
    return Path(name).expanduser().exists()


def locate(flag: str, name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """A local path as it is; else a folder that holds the hub's files which match `patterns`."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    # `output/checkpoint-9` is a mistyped path, which the hub should not be asked about.
    looks_local = len(path.parts) > 1 and path.parent.is_dir()
    if looks_local or not _HUB_NAME.fullmatch(name):
        raise UserError(f"{flag} {name}: no such folder.")
    return _download(flag, name, patterns, revision)


def _download(flag: str, name: str, patterns: Sequence[str], revision: str | None) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns), tqdm_class=_quiet_bar()
        )
    except errors.GatedRepoError:
        reason = "it is gated: accept its terms on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        reason = f"the hub has no revision {revision} of it"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "the hub has no such model that you may read"
    except OSError as error:
        reason = f"it could not be downloaded: {str(error).strip().splitlines()[0]}"
    else:
        return Path(folder)
    raise UserError(f"{flag} {name}: no such folder, and {reason.rstrip('.')}.")


def _quiet_bar() -> type:
    from huggingface_hub.utils import tqdm

    class QuietBar(tqdm):
        """Shows only when a download takes a while, and never when piped."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"delay": 2, "leave": False, "disable": None})

    return QuietBar


def matching_files(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    """By their paths within the folder."""
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)))
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}
