"""Detects a row's format from its columns, and reads it as a conversation, text or token ids."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.data.conversation import Conversation, add_turns, as_list, as_text, kind_of, tools_of
from plait.data.records import (
    NOT_UTF8,
    BadRow,
    Fractional,
    Passage,
    Record,
    is_valid_text,
    parse_json,
)
from plait.errors import UserError, did_you_mean

_TURNS = ("messages", "conversations", "conversation")
_QUERIES = ("query", "prompt", "question", "problem")
_CONTEXTS = ("input", "context")
_RESPONSES = ("response", "answer", "output", "completion", "solution")
_TEXTS = ("text", "content")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
MEDIA_COLUMNS = {
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "intervals": ("second_per_grid_ts",),
}
_VISUAL = (*MEDIA_COLUMNS["images"], *MEDIA_COLUMNS["videos"])
_MEDIA = (*_VISUAL, "audios", "audio")
TASK_COLUMNS = {
    "label": ("label", "labels", "category", "class", "score", "target"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "positive": ("positive", "positives", "pos", "positive_messages", "response", "answer"),
    "negative": ("negative", "negatives", "neg", "negative_messages", "rejected_response"),
}
KNOWN_COLUMNS = frozenset(
    (*_TURNS, *_QUERIES, *_CONTEXTS, *_RESPONSES, *_TEXTS, *_SYSTEMS, *_TOOLS, *_MASKS)
) | {"instruction", "history", "input_ids", "labels", "attention_mask", "routed_experts"}
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.int64]
    weights: NDArray[np.float64]  # of each token as a target
    routes: Any = None  # as the row gives them; only --router_replay_mode R3 reads them


Row = Conversation | Passage | Tokens


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    read: Callable[[dict[str, Any]], Row]
    columns: dict[str, str]  # what `read` calls it: its key in the row
    usage: dict[str, bool]  # whether each key of the row is read, or was set aside on purpose


_PLAIN_TEXT = Format("plain text", lambda row: Passage(row["text"]), {}, {})


def column_name(spelt: str) -> str:
    return re.sub(r"[\s-]+", "_", spelt.strip().strip("\ufeff\u200b").lower())


def checked_renames(columns: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for old, new in columns.items():
        if column_name(new) not in (*KNOWN_COLUMNS, *TASK_COLUMNS, *_VISUAL, "chosen", "_"):
            hint = did_you_mean(new, KNOWN_COLUMNS) or (
                " Your column's name comes first. Plait's names include messages, query, response, "
                "system and text, and _ sets a column aside."
            )
            raise UserError(f"--columns renames {old!r} to {new!r}, which is never read.{hint}")
    return tuple(columns.items())


def as_object(row: Any) -> dict[str, Any]:
    if isinstance(row, BadRow):
        raise row
    if isinstance(row, str):
        if not is_valid_text(row):
            raise BadRow(NOT_UTF8)
        row = parse_json(row)
    if not isinstance(row, dict):
        raise BadRow(f"a row must be an object with named columns, not {kind_of(row)}")
    return row


def filled_columns(row: dict[str, Any]) -> tuple[str, ...]:
    """Parquet fills the columns that a row lacks with null, and pandas with NaN."""
    return tuple(key for key, value in row.items() if value is not None and value == value)


def read_row(record: Record, renames: tuple[tuple[str, str], ...]) -> tuple[Row, Format]:
    row = record.value
    if isinstance(row, Passage):
        return row, _PLAIN_TEXT
    row = as_object(row)
    filled = filled_columns(row)
    found = _detect(filled, renames)
    refuse_unused_media(row, found.usage)
    return found.read({role: row[key] for role, key in found.columns.items()}), found


def refuse_unused_media(row: dict[str, Any], usage: Mapping[str, bool]) -> None:
    for key, used in usage.items():
        if not used and key.lower() in _MEDIA and row[key] not in ("", []):
            raise BadRow(
                f"`{key}` holds media, of which Plait reads a conversation's images and videos "
                f"""only. To train without it, pass --columns '{{"{key}": "_"}}'"""
            )


@lru_cache(maxsize=1024)
def _detect(keys: tuple[str, ...], renames: tuple[tuple[str, str], ...]) -> Format:
    keys_by_name = rename(keys, dict(renames))

    def one_of(*names: str) -> str | None:
        found = [keys_by_name[name] for name in names if name in keys_by_name]
        if len(found) > 1:
            raise BadRow(
                f"both `{found[0]}` and `{found[1]}` could be the {names[0]}. Set one aside, "
                f"""as in --columns '{{"{found[1]}": "_"}}'"""
            )
        return found[0] if found else None

    def format_of(name: str, read: Callable[[Any], Row], **roles: str | None) -> Format:
        columns = {role: key for role, key in roles.items() if key is not None}
        used = {*columns.values(), *(key for key in keys if column_name(key) in set_aside)}
        return Format(name, read, columns, {key: key in used for key in keys})

    set_aside = {column_name(old) for old, new in renames if new == "_"}
    if ids := one_of("input_ids"):
        masks = {"labels": one_of("labels"), "real": one_of("attention_mask")}
        masks["routes"] = one_of("routed_experts")
        return format_of("token ids", _read_tokens, ids=ids, mask=one_of(*_MASKS), **masks)

    shared = {"system": one_of(*_SYSTEMS), "tools": one_of(*_TOOLS)}
    shared |= {role: one_of(*names) for role, names in MEDIA_COLUMNS.items()}
    if turns := one_of("messages") or one_of(*_TURNS):
        name = "messages" if "messages" in keys_by_name else "ShareGPT"
        return format_of(name, _read_turns, turns=turns, **shared)

    instruction = one_of("instruction")
    query = instruction or one_of(*_QUERIES)
    response = one_of(*_RESPONSES) or (query and not instruction and one_of("text")) or None
    context = one_of(*_CONTEXTS) if response else None
    if response and (query or context):
        name = "Alpaca" if instruction else column_name(f"{query or context}/{response}")
        parts = {"query": query, "context": context, "response": response}
        return format_of(name, _read_exchange, history=one_of("history"), **parts, **shared)
    if not query and not response and (text := one_of("text") or one_of("content")):
        if "role" not in keys_by_name:
            return format_of("text", _read_text, text=text)
        raise BadRow('this is one turn, not a conversation. Put the turns in {"messages": [...]}')

    lack = "no answer" if query else "no question" if response else "no known format"
    raise BadRow(
        f"{lack} in a row with the columns {', '.join(key[:40] for key in keys[:12]) or '(none)'}. "
        "Expected messages, conversations, instruction and output, query and response, text or "
        """input_ids. To rename columns, pass --columns '{"yours": "query", "other": "response"}'"""
    )


def rename(keys: tuple[str, ...], renames: Mapping[str, str]) -> dict[str, str]:
    """Each column's key in the row. A renamed column displaces any that would play its part."""
    wanted = {column_name(old): column_name(new) for old, new in renames.items()}
    kept: dict[str, str] = {}
    renamed: dict[str, str] = {}
    for key in keys:
        name = column_name(key)
        found, name = (renamed, wanted[name]) if name in wanted else (kept, name)
        if name in found and name in KNOWN_COLUMNS:
            raise BadRow(f"`{found[name]}` and `{key}` are both read as `{name}`. Rename one")
        found[name] = key
    for rivals in (_TURNS, ("instruction", *_QUERIES), _RESPONSES, _CONTEXTS, _TEXTS, _SYSTEMS):
        if renamed.keys() & rivals:
            kept = {name: key for name, key in kept.items() if name not in rivals}
    if renamed.keys() & {*_QUERIES, *_RESPONSES, "instruction"}:
        kept = {name: key for name, key in kept.items() if name not in (*_TURNS, "input_ids")}
    elif renamed.keys() & _TEXTS:
        kept = {name: key for name, key in kept.items() if name not in KNOWN_COLUMNS}
    return kept | renamed


def _read_turns(row: dict[str, Any]) -> Row:
    conversation = Conversation()
    add_turns(conversation, row["turns"], "the conversation")
    if not conversation.messages:
        raise BadRow("the conversation has no turns")
    first, *rest = conversation.messages
    if not rest and first["role"] == "assistant" and "tool_calls" not in first:
        if _finish(conversation, row).has_media:
            raise BadRow("an image or video needs a user's turn to be shown in")
        return Passage(first["content"])  # ms-swift's spelling of pre-training text
    return _finish(conversation, row)


def _read_exchange(row: dict[str, Any]) -> Row:
    conversation = Conversation()
    for pair in as_list(row.get("history", []), "`history`"):
        if isinstance(pair, dict):
            add_turns(conversation, [pair], "`history`")
        elif isinstance(pair, list) and len(pair) == 2:
            conversation.add("user", as_text(pair[0], "a query in `history`"))
            conversation.add("assistant", as_text(pair[1], "a response in `history`"))
        else:
            raise BadRow("`history` must be a list of [query, response] pairs")

    if _is_turns(row.get("query")):  # TRL's prompt and completion: only the completion is learnt
        add_turns(conversation, row["query"], "the prompt")
        conversation.weights = [weight or 0.0 for weight in conversation.weights]
    else:
        parts = [as_text(row[part], "the question") for part in ("query", "context") if part in row]
        conversation.add("user", "\n".join(part for part in parts if part.strip()))
        if not conversation.messages[-1]["content"]:
            raise BadRow("the question is empty")
    if _is_turns(row["response"]):
        add_turns(conversation, row["response"], "the completion")
    else:
        conversation.add("assistant", as_text(row["response"], "the answer"))
    return _finish(conversation, row)


def _is_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _finish(conversation: Conversation, row: dict[str, Any]) -> Conversation:
    if "system" in row:
        conversation.default_system(as_text(row["system"], "`system`"))
    if "tools" in row:
        conversation.tools = tools_of(row["tools"])
    if row.keys() & MEDIA_COLUMNS:
        conversation.attach(*map(row.get, MEDIA_COLUMNS))
    return conversation


def _read_text(row: dict[str, Any]) -> Row:
    return Passage(as_text(row["text"], "`text`"))


def _read_tokens(row: dict[str, Any]) -> Row:
    ids = _numbers(row["ids"], "`input_ids`", whole=True)
    weights = np.ones(len(ids))
    if "labels" in row:
        labels = _numbers(row["labels"], "`labels`", whole=True, length=len(ids))
        if np.any((labels != ids) & (labels != _IGNORED_LABEL)):
            raise BadRow("each of `labels` must be -100 or the id in its place. Do not shift them")
        weights *= labels != _IGNORED_LABEL
    if "mask" in row:
        weights *= _numbers(row["mask"], "the loss mask", length=len(ids))
    if "real" in row:
        real = _numbers(row["real"], "`attention_mask`", length=len(ids)) != 0
        ids, weights = ids[real], weights[real]
    if len(ids) and not (ids.min() >= 0 and ids.max() < 2**31):
        raise BadRow(
            f"`input_ids` holds {ids.min() if ids.min() < 0 else ids.max()}, not a token id"
        )
    if not np.all((weights >= 0) & (weights < 1e30)):
        raise BadRow("the loss mask must hold numbers from 0 up")
    return Tokens(ids, weights, row.get("routes"))


def _numbers(value: Any, what: str, *, whole: bool = False, length: int | None = None) -> Any:
    items = as_list(value, what)
    allowed = {int} if whole else {int, float, Fractional, bool}
    if not set(map(type, items)) <= allowed:
        odd = json.dumps(next(item for item in items if type(item) not in allowed), default=str)
        raise BadRow(f"{what} must hold {'whole ' if whole else ''}numbers, not {odd[:40]}")
    if length is not None and len(items) != length:
        raise BadRow(f"{what} has {len(items)} entries and `input_ids` has {length}")
    try:
        return np.array(items, np.int64 if whole else np.float64)
    except OverflowError:
        raise BadRow(f"{what} holds a number that is too large") from None
