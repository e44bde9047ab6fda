"""Loads a tokenizer, and gives it the chat template that training will use."""

from __future__ import annotations

import datetime
import json
from pathlib import Path
from typing import TYPE_CHECKING

from plait.data.readers.text import open_text
from plait.data.records import is_valid_text
from plait.data.template import ChatTemplate
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a model that has none. The generation prompt ends without a space, because most tokenizers
# join a space to the word after it.
FALLBACK_TEMPLATE = """\
{{- bos_token if bos_token and bos_token != eos_token else '' }}
{%- if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role | capitalize + ': ' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- ('\\n' if message.content or not loop.first else '') + call.function | tojson }}
    {%- endfor %}
    {{- (eos_token if message.role == 'assistant' else '') + '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}
"""
_GIVE_TOKENIZER = "Give --tokenizer a hub name or folder that has one."
_FOREIGN = "plait_template_is_foreign"  # on the tokenizer, so that it survives pickling


def load_tokenizer(
    folder: Path, *, trust_remote_code: bool = False, chat_template: str | None = None
) -> PreTrainedTokenizerBase:
    """The tokenizer in a local folder. `chat_template` is a .jinja file to use instead."""
    from transformers import AutoTokenizer

    template = None if chat_template is None else _read_template(Path(chat_template))
    patterns = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
    if not any(path for pattern in patterns for path in folder.glob(pattern)):
        raise UserError(f"{folder} has no tokenizer files. {_GIVE_TOKENIZER}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, local_files_only=True
        )
    except Exception as error:  # the Rust library raises plain Exception
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The tokenizer in {folder} comes with its own code. If you trust that code, "
                "pass --trust_remote_code true."
            ) from None
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"Cannot load the tokenizer in {folder}: {cause}. {_GIVE_TOKENIZER}"
        ) from None
    # From a config alone, transformers builds a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise UserError(f"The tokenizer in {folder} has no vocabulary. {_GIVE_TOKENIZER}")

    if template is None and not tokenizer.chat_template:
        template = _processor_template(folder) or FALLBACK_TEMPLATE
    if template is not None:
        tokenizer.chat_template = template
    setattr(tokenizer, _FOREIGN, template is not None)
    return tokenizer


def chat_template_to_export(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """The template in use, unless the tokenizer's own files already hold it."""
    return str(tokenizer.chat_template) if getattr(tokenizer, _FOREIGN, False) else None


def end_of_turn_tokens(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The tokens at which an answer stops."""
    tokens = [*ChatTemplate(tokenizer, datetime.date.today()).end_tokens, tokenizer.eos_token]
    vocabulary = tokenizer.get_vocab()
    return {vocabulary[token] for token in tokens if token in vocabulary}


def _read_template(path: Path) -> str:
    try:
        with open_text(path) as file:
            template = file.read()
    except OSError as error:
        raise UserError(
            f"--chat_template {str(path)[:80]}: {error.strerror}. Give the path of a .jinja file."
        ) from None
    if "messages" not in template or not is_valid_text(template):
        raise UserError(
            f"--chat_template {path}: expected a Jinja template of `messages`, in UTF-8."
        )
    return template


def _processor_template(folder: Path) -> str | None:
    """Older vision models keep their template where only the processor looks."""
    path = folder / "chat_template.json"
    try:
        return str(json.loads(path.read_bytes())["chat_template"]) if path.exists() else None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} holds no template. Give one with --chat_template.") from None
