"""Reads the rows of tasks that judge whole documents: labels, preferences and retrieval."""

import math
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from plait.config.task import Task
from plait.data.conversation import Conversation, add_turns, as_list, as_text, kind_of, tools_of
from plait.data.records import BadRow, Record, parse_json
from plait.data.rows import (
    MEDIA_COLUMNS,
    TASK_COLUMNS,
    as_object,
    filled_columns,
    refuse_unused_media,
    rename,
)

# A conversation, a text, or two texts that the tokenizer joins.
Part = Conversation | str | tuple[str, str]
Label = str | int | float | list[Any] | None

_TURNS = ("messages", "conversations", "conversation")
_QUERIES = ("instruction", "query", "prompt", "question", "anchor")
_RESPONSES = ("response", "output", "answer", "completion")
_NUMBER = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Group:
    """A row's documents, which are judged together. With none, there is nothing to learn."""

    format: str
    parts: list[Part]
    label: Label = None


class _Columns:
    """A row by Plait's names, which remembers the columns that were read."""

    def __init__(self, record: Record, renames: tuple[tuple[str, str], ...]) -> None:
        self.row = as_object(record.value)
        keys = filled_columns(self.row)
        self._keys = rename(keys, dict(renames))
        set_aside = {key for key in keys if dict(renames).get(key) == "_"}
        self.usage = {key: key in set_aside for key in keys}

    def get(self, *names: str) -> Any:
        """The first of these columns that the row has."""
        key = next((self._keys[name] for name in names if name in self._keys), None)
        if key is None:
            return None
        self.usage[key] = True
        return self.row[key]

    def require(self, what: str, *names: str) -> Any:
        if (value := self.get(*names)) is None:
            raise BadRow(
                f"no {what} in a row with the columns {', '.join(self.usage) or '(none)'}. "
                f"Expected {' or '.join(names)}. To rename one, pass "
                f"""--columns '{{"yours": "{names[0]}"}}'"""
            )
        return value

    def prompt(self) -> Conversation:
        """The turns before an answer, which may be none."""
        conversation = Conversation()
        if (turns := self.get(*_TURNS)) is not None:
            add_turns(conversation, turns, "the conversation")
        elif isinstance(query := self.get(*_QUERIES), list):
            add_turns(conversation, query, "the prompt")
        elif query is not None:
            texts = [as_text(part, "the question") for part in (query, self.get("input") or "")]
            conversation.add("user", "\n".join(text for text in texts if text.strip()))
        return conversation

    def finish(self, conversation: Conversation) -> Conversation:
        if not conversation.messages:
            raise BadRow("the conversation has no turns")
        if (system := self.get("system", "system_prompt")) is not None:
            conversation.default_system(as_text(system, "`system`"))
        if (tools := self.get("tools")) is not None:
            conversation.tools = tools_of(tools)
        conversation.attach(*(self.get(*names) for names in MEDIA_COLUMNS.values()))
        return conversation


def read_group(
    record: Record, renames: tuple[tuple[str, str], ...], task: Task
) -> tuple[Group, dict[str, bool]]:
    """Also whether each column was used."""
    columns = _Columns(record, renames)
    group = _READERS[task](columns)
    refuse_unused_media(columns.row, columns.usage)
    return group, columns.usage


def _labelled(columns: _Columns) -> Group:
    label = _label(columns.require("label", *TASK_COLUMNS["label"]))
    conversation = columns.prompt()
    if not conversation.messages:
        text = columns.require("text", "text", "content", "sentence", "messages", "query")
        return Group("text", [_text(text)], label)
    if (response := columns.get(*_RESPONSES)) is not None:
        conversation.add("assistant", as_text(response, "the answer"))
    return Group("messages", [columns.finish(conversation)], label)


def _label(value: Any, *, in_list: bool = False) -> Label:
    """Tables hold numbers and lists as text."""
    if isinstance(value, str):
        value = value.strip()
        if value.startswith("[") and not in_list:
            value = parse_json(value, "the label")
        elif _NUMBER.fullmatch(value):
            value = int(value) if value.lstrip("+-").isdecimal() else float(value)
    if isinstance(value, list) and not in_list:
        return _label_list([_label(item, in_list=True) for item in value])
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str) and value:
        return value
    raise BadRow(f"a label must be a name, a number or a list of them, not {kind_of(value)}")


def _label_list(items: list[Any]) -> list[Any]:
    kinds = set(map(type, items))
    if kinds == {int, float}:
        return [float(item) for item in items]
    if kinds == {int} and len(set(items)) < len(items):
        raise BadRow(
            "a list of whole numbers names the classes that apply, and this one repeats some. For "
            "one number for each output, write them with a point, as in [0.0, 1.0, 0.0]"
        )
    return items


def _text(value: Any) -> str:
    if not (text := as_text(value, "the text")).strip():
        raise BadRow("a text is empty")
    return text


def _preference(columns: _Columns) -> Group:
    prompt = columns.prompt()
    rejected = columns.require("rejected answer", *TASK_COLUMNS["rejected"])
    if (chosen := columns.get("chosen", *_RESPONSES)) is not None:
        better = _answered(prompt, chosen, "the chosen answer")
    else:  # the conversation is the chosen side, and the other replaces its last round
        better, prompt = prompt, deepcopy(prompt)
        asked = [n for n, message in enumerate(prompt.messages, 1) if message["role"] == "user"]
        del prompt.messages[max(asked, default=0) :], prompt.weights[max(asked, default=0) :]
    sides = [
        columns.finish(side)
        for side in (better, _answered(prompt, rejected, "the rejected answer"))
    ]
    if sides[0].messages == sides[1].messages:
        return Group("preference", [])
    for side in sides:
        if side.messages[-1]["role"] != "assistant":
            raise BadRow("both sides of a preference must end with an answer")
        if side.messages[0]["role"] == "assistant":
            raise BadRow("a preference needs a prompt, in `prompt` or as the sides' first turns")
    # Only what follows the turns that the sides share is compared.
    pairs = zip(sides[0].messages, sides[1].messages, strict=False)
    for shared, (left, right) in enumerate(pairs):
        if left != right:
            break
        sides[0].weights[shared] = sides[1].weights[shared] = 0.0
    return Group("preference", list(sides))


def _answered(prompt: Conversation, answer: Any, what: str) -> Conversation:
    """An answer may be text, turns that follow the prompt, or a whole conversation."""
    turns = Conversation()
    if isinstance(answer, list | dict):
        add_turns(turns, answer if isinstance(answer, list) else [answer], what)
    else:
        turns.add("assistant", as_text(answer, what))
    if not turns.messages or turns.messages[0]["role"] != "assistant":
        return turns
    return Conversation(prompt.messages + turns.messages, prompt.weights + turns.weights)


def _retrieval(columns: _Columns) -> tuple[Conversation | str, list[Any], list[Any]]:
    """The query, and the documents that do and do not answer it."""

    def documents(value: Any) -> list[Conversation | str]:
        is_listed = isinstance(value, str) and value.startswith('["')  # in a table's cell
        items = as_list(value, "the documents") if is_listed else value
        is_one = not isinstance(items, list) or (items and isinstance(items[0], dict))
        return [_document(item) for item in ([items] if is_one else items)]

    query = _document(columns.require("query", "query", "anchor", "question", "messages"))
    positives = documents(columns.require("positive document", *TASK_COLUMNS["positive"]))
    if not positives:
        raise BadRow("the row has no positive document")
    return query, positives, documents(columns.get(*TASK_COLUMNS["negative"]) or [])


def _document(value: Any) -> Conversation | str:
    if not isinstance(value, list):
        return _text(value)
    conversation = Conversation()
    add_turns(conversation, value, "a document")
    if not conversation.messages:
        raise BadRow("a document has no turns")
    return conversation


def _embedding(columns: _Columns) -> Group:
    query, positives, negatives = _retrieval(columns)
    if len(positives) > 1:
        raise BadRow("an embedding row takes one positive document. Give each its own row")
    return Group("retrieval", [query, *positives, *negatives])


def _reranking(columns: _Columns) -> Group:
    """The label counts the positive documents, which come first."""
    query, positives, negatives = _retrieval(columns)

    def joined(document: Conversation | str) -> Part:
        if isinstance(query, str) and isinstance(document, str):
            return query, document
        if isinstance(query, str) or isinstance(document, str):
            raise BadRow("the query and its documents must be all text or all turns")
        return Conversation(query.messages + document.messages, query.weights + document.weights)

    return Group("retrieval", [*map(joined, positives + negatives)], len(positives))


_READERS: dict[Task, Callable[[_Columns], Group]] = {
    "seq_cls": _labelled,
    "dpo": _preference,
    "reward": _preference,
    "embedding": _embedding,
    "reranker": _reranking,
}
