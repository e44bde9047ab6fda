"""Turns in any of their spellings become the messages that chat templates take."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from plait.data.records import BadRow, Fractional, parse_json
from plait.errors import did_you_mean

Message = dict[str, Any]
PLACEHOLDER = re.compile(r"<(image|video)>")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(
        ("tool", "tool_response", "function", "function_response", "observation", "ipython"), "tool"
    ),
}
_MEDIA_PARTS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video"}
_REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    # One for each message. None leaves the choice to --loss_scale.
    weights: list[float | None] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    # By kind, for the placeholders in order. A message with typed parts lists its own `media`.
    media: dict[str, list[Any]] = field(default_factory=dict)
    frame_intervals: list[float] = field(default_factory=list)  # in seconds, for each video

    @property
    def has_media(self) -> bool:
        return any(self.media.values()) or any("media" in message for message in self.messages)

    def attach(self, images: Any, videos: Any, intervals: Any) -> None:
        """A row's columns, each of which may be None."""
        videos = _one_or_more(videos, "`videos`")
        self.media = {"image": _one_or_more(images, "`images`"), "video": videos}
        try:
            self.frame_intervals = list(map(float, _one_or_more(intervals, "`second_per_grid_ts`")))
        except (TypeError, ValueError):
            raise BadRow("`second_per_grid_ts` must be a list of numbers") from None

    def add(self, role: str, content: str, weight: float | None = None, **more: Any) -> None:
        self.messages.append({"role": role, "content": content, **more})
        self.weights.append(weight)

    def default_system(self, system: str | None) -> None:
        if system and not (self.messages and self.messages[0]["role"] == "system"):
            self.messages.insert(0, {"role": "system", "content": system})
            self.weights.insert(0, None)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Fractional):
        return value.spelling
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    if hasattr(value, "isoformat") or hasattr(value, "quantize"):  # dates and decimals in Parquet
        return str(value)
    raise BadRow(f"{what} must be text, not {kind_of(value)}")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a table or a Parquet column may hold as JSON."""
    if isinstance(value, str):
        value = parse_json(value, what) if value.strip() else []
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list, not {kind_of(value)}")
    return value


def _one_or_more(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and (not value.strip() or value.lstrip().startswith("[")):
        return as_list(value, what)
    return value if isinstance(value, list) else [] if value is None else [value]


def kind_of(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", str: "text", bytes: "bytes", type(None): "null"}
    return kinds.get(type(value)) or repr(value)[:40]


def add_turns(conversation: Conversation, turns: Any, what: str) -> None:
    for number, turn in enumerate(as_list(turns, what), 1):
        try:
            if not isinstance(turn, dict):
                raise BadRow(f"expected an object with role and content, not {kind_of(turn)}")
            fields = {key.strip().lower(): item for key, item in turn.items() if item is not None}
            _add_turn(conversation, fields)
        except BadRow as error:
            raise BadRow(f"turn {number} of {what}: {error}") from None


def _add_turn(conversation: Conversation, turn: dict[str, Any]) -> None:
    spelt = turn.get("role", turn.get("from"))
    if spelt is None:
        speakers = [key for key in turn if key in _ROLES]  # a pair: {"human": …, "assistant": …}
        if not speakers:
            raise BadRow(f"no `role` or `from` among its keys ({', '.join(turn)})")
        for key in sorted(speakers, key=list(_ROLES).index):
            _add_turn(conversation, {"role": key, "content": turn[key]})
        return
    name = str(spelt).strip().lower()
    if not (role := _ROLES.get(name)):
        hint = did_you_mean(name, _ROLES) or " Use system, user, assistant or tool"
        raise BadRow(f"unknown role {spelt!r}.{hint}")

    content, weight = turn.get("content", turn.get("value")), _weight_of(turn)
    if role == "tool_call":
        _add_calls(conversation, _calls_of(content), weight)
        return
    more: dict[str, Any] = {key: str(turn[key]) for key in ("name", "tool_call_id") if key in turn}
    if role == "assistant":
        if calls := turn.get("tool_calls") or turn.get("function_call"):
            more["tool_calls"] = _calls_of(calls)
        if spelling := next(filter(turn.get, _REASONING), None):
            # Templates read one name or the other.
            more["reasoning_content"] = more["thinking"] = as_text(turn[spelling], "the reasoning")
    elif weight and ("loss" in turn or "loss_scale" in turn):
        raise BadRow("only assistant turns can be given a loss. --loss_scale all learns every turn")
    if content is None and not more.keys() & {"tool_calls", "reasoning_content"}:
        raise BadRow("no `content` or `value`")
    text, media = _content_of(content, role)
    conversation.add(role, text, weight, **more, **({"media": media} if media else {}))


def _add_calls(conversation: Conversation, calls: list[Message], weight: float | None) -> None:
    """Calls that follow the assistant's words, or each other, belong to one turn."""
    if not conversation.messages or conversation.messages[-1]["role"] != "assistant":
        conversation.add("assistant", "", weight)
    elif weight is not None:
        if conversation.weights[-1] not in (None, weight):
            raise BadRow("a tool call and the turn that it joins have different weights")
        conversation.weights[-1] = weight
    conversation.messages[-1].setdefault("tool_calls", []).extend(calls)


def _content_of(content: Any, role: str) -> tuple[str, list[tuple[str, Any]]]:
    """With a placeholder for each typed image or video, whose sources come second."""
    if content is None:
        return "", []
    parts = content if isinstance(content, list) else None
    if parts and all(isinstance(part, dict) and "type" in part for part in parts):
        unknown = [part["type"] for part in parts if part["type"] not in ("text", *_MEDIA_PARTS)]
        if not unknown:
            return _joined(parts)
        if role != "tool":
            raise BadRow(f"content of type {unknown[0]!r} is none of text, image and video")
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str), []
    return as_text(content, "the content"), []


def _joined(parts: list[dict[str, Any]]) -> tuple[str, list[tuple[str, Any]]]:
    texts: list[str] = []
    sources: dict[int, Any] = {}  # by the placeholder's place in the text
    for part in parts:
        if kind := _MEDIA_PARTS.get(part["type"]):
            keys = (kind, "image_url", "url", "path", "bytes", "base64")
            sources[sum(map(len, texts))] = next(filter(None, map(part.get, keys)), None)
        texts.append(f"<{kind}>" if kind else as_text(part.get("text"), "a text part"))
    text = "".join(texts)
    media = [(found[1], sources.get(found.start())) for found in PLACEHOLDER.finditer(text)]
    return text, media if sources else []


def _weight_of(turn: dict[str, Any]) -> float | None:
    weight = None
    for key in ("loss", "weight", "loss_scale"):
        if key not in turn:
            continue
        try:
            value = float({"true": 1, "false": 0}.get(str(turn[key]).lower(), turn[key]))
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not 0 <= value < 1e30:
            raise BadRow(f"`{key}` must be true, false or a number from 0 up, not {turn[key]!r}")
        weight = value if weight is None else weight * value
    return weight


def _calls_of(value: Any) -> list[Message]:
    if isinstance(value, str):
        value = parse_json(value, "the tool call")
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = _function_of(call, "a tool call")
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):  # OpenAI's spelling; templates expect an object
            arguments = parse_json(arguments, "the tool call's `arguments`")
        calls.append(
            {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
            | ({"id": str(call["id"])} if call.get("id") is not None else {})
        )
    return calls


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    """Function schemas in the form that transformers documents for templates."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, "`tools`")
    listed = [value] if isinstance(value, dict) else as_list(value, "`tools`")
    tools = [parse_json(tool, "a tool") if isinstance(tool, str) else tool for tool in listed]
    return [
        {"type": "function", "function": _function_of(tool, "a tool")} for tool in tools
    ] or None


def _function_of(value: Any, what: str) -> dict[str, Any]:
    function = (value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} must be an object with a `name`")
    return function
