"""Renders a conversation, and finds the assistant's turns in the text.

The text is always that of one rendering of the whole conversation. To find a turn in it, the
conversation is rendered again with a mark at the end of each message. An answer starts where the
generation prompt after the previous message would end, and stops after its end-of-turn token.
Marks survive templates that trim content, move the system prompt or rewrite earlier turns.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from plait.data.conversation import Conversation, Message
from plait.data.records import BadRow
from plait.data.template import MARK, ChatTemplate, after_mark, mark

Span = tuple[int, int]

_SLOT = re.compile(r"zq7slot\d+x")
_THINKING = re.compile(r"(?:<think>)?(.*?)</think>", re.DOTALL)


@dataclass(frozen=True)
class Rendering:
    text: str
    answers: dict[int, Span]  # by the message's index
    notes: list[str]  # what of the row is not in the text as it was given


@dataclass(frozen=True)
class _Shape:
    """How a template frames some sequence of roles, if it treats all contents alike."""

    frames: list[str]  # the text before each message's content, and after the last
    margins: dict[int, Span]  # how far each answer reaches before and after its content


def render(template: ChatTemplate, conversation: Conversation) -> Rendering:
    messages, tools, notes = conversation.messages, conversation.tools, []
    if tools and not template.shows_tools:
        notes.append("the template leaves out `tools`. --chat_template can give one that has them")
    if any("tool_calls" in message for message in messages) and not template.shows_calls:
        messages = [_with_calls_as_text(message, template.call_opener) for message in messages]
        notes.append("the template has no form for tool calls, so they are written as JSON text")
    text = template.text(messages, tools)
    answers = None if tools else _answers_by_shape(template, messages, text)
    if answers is None:
        answers = _answers_by_marks(template, messages, tools, text)
        notes += dict.fromkeys(_left_out(messages, text))
    if not template.ends_last_answer:
        notes.append(
            "the template puts no end token after the last answer, so answers may not stop"
        )
    return Rendering(text, answers, notes)


def _with_calls_as_text(message: Message, opener: str) -> Message:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = opener + json.dumps(functions, ensure_ascii=False, default=str)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def _answers_by_shape(
    template: ChatTemplate, messages: list[Message], text: str
) -> dict[int, Span] | None:
    """The quick way: where the text is just known frames around the contents, add up lengths."""
    if any(len(message) > 2 for message in messages):
        return None
    shape = _shape_of(template, tuple(message["role"] for message in messages))
    if shape is None or not text.startswith(shape.frames[0]):
        return None
    answers, position = {}, len(shape.frames[0])
    for index, message in enumerate(messages):
        content, frame = message["content"], shape.frames[index + 1]
        if not text.startswith(content + frame, position):
            content = content.strip()
            if not text.startswith(content + frame, position):
                return None
        if margins := shape.margins.get(index):
            answers[index] = (position - margins[0], position + len(content) + margins[1])
        position += len(content) + len(frame)
    return answers if position == len(text) else None


@lru_cache(maxsize=256)
def _shape_of(template: ChatTemplate, roles: tuple[str, ...]) -> _Shape | None:
    messages = [{"role": role, "content": f"zq7slot{n}x"} for n, role in enumerate(roles)]
    text = template.text_or_nothing(messages)
    slots = list(_SLOT.finditer(text))
    if [slot[0] for slot in slots] != [message["content"] for message in messages]:
        return None
    margins = {
        index: (slots[index].start() - start, stop - slots[index].end())
        for index, (start, stop) in _answers_by_marks(template, messages, None, text).items()
    }
    return _Shape(_SLOT.split(text), margins)


def _answers_by_marks(
    template: ChatTemplate, messages: list[Message], tools: Any, text: str
) -> dict[int, Span]:
    marked = [_with_mark(message, index) for index, message in enumerate(messages)]
    unmarked, ends = _take_marks(template.text_or_nothing(marked, tools))
    if unmarked != text:  # the template looks at how a content ends, so go by headers alone
        ends = {}
    leads: dict[str, str] = {}  # by role: from a message's end to the start of its answer

    def start_of(index: int, position: int) -> int:
        if index - 1 in ends and (role := messages[index - 1]["role"]) in ("user", "tool"):
            if role not in leads or not text.startswith(leads[role], position):
                prompt = template.text_or_nothing(marked[:index], tools, prompt=True)
                leads[role] = after_mark(prompt, index - 1)
            # This fails where the prompt opens a thinking block that earlier turns do not keep.
            if leads[role] and text.startswith(leads[role], position):
                return position + len(leads[role])
        found = text.find(template.header, position, ends.get(index, len(text)))
        if found < 0 or not template.header:
            raise BadRow(f"cannot find where turn {index + 1} starts in the template's text")
        return found + len(template.header)

    def stop_of(index: int, start: int) -> int:
        inside = max(start, ends.get(index, start))
        limit = next((end for later, end in ends.items() if later > index), len(text))
        if ending := template.ending.search(text, inside, limit):
            return ending.end()
        if index == len(messages) - 1:
            return max(inside, len(text.rstrip()))
        if index not in ends and messages[index]["content"].strip():
            raise BadRow(f"cannot find where turn {index + 1} ends in the template's text")
        return inside

    answers, position = {}, 0
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            start = start_of(index, position)
            position = stop_of(index, start)
            answers[index] = (start, position)
        elif ends.get(index, 0) <= ends.get(index + 1, len(text)):  # else it was moved further on
            position = max(position, ends.get(index, 0))
    return answers


def _with_mark(message: Message, index: int) -> Message:
    """The mark goes last, but before any whitespace that the template may trim."""
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"]
        last = calls[-1] | {"function": function | {"name": function["name"] + mark(index)}}
        return message | {"tool_calls": [*calls[:-1], last]}
    content = message["content"]
    words = content.rstrip()
    return message | {"content": words + mark(index) + content[len(words) :]} if words else message


def _take_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where each one first was."""
    ends: dict[int, int] = {}
    removed = 0
    for found in MARK.finditer(marked):
        ends.setdefault(int(found[1]), found.start() - removed)
        removed += len(found[0])
    return MARK.sub("", marked), ends


def _left_out(messages: list[Message], text: str) -> Iterator[str]:
    def shown(words: str) -> bool:
        words = words.strip()
        return words in text or json.dumps(words, ensure_ascii=False)[1:-1] in text

    for message in messages:
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if message["role"] == "assistant" and (thinking := _THINKING.match(content.lstrip())):
            content, reasoning = content.lstrip()[thinking.end() :], thinking[1]
        if not shown(reasoning):
            yield "the template leaves out the reasoning of some turns"
        if not shown(content):
            yield f"the template leaves out or changes the text of {message['role']} turns"
        elif not all(shown(call["function"]["name"]) for call in message.get("tool_calls", ())):
            yield "the template leaves out some tool calls"
