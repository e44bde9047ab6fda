"""Renders a conversation with the model's chat template, and finds the assistant's turns in it.

The text is always that of one rendering of the whole conversation. To find a turn in it, the
conversation is rendered again with a mark at the end of each message. An answer starts where the
generation prompt after the previous message would end, and stops after its end-of-turn token.
Marks survive templates that trim content, move the system prompt or rewrite earlier turns.
"""

from __future__ import annotations

import datetime
import json
import re
from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from plait.data.conversation import Conversation, Message
from plait.data.records import BadRow
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]

# Letters and digits only, so that trimming and JSON escaping leave a mark as it is.
_MARK = re.compile(r"zq7mark(\d+)x")
_THINKING = re.compile(r"<think>(.*?)</think>", re.DOTALL)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}
_MAX_SHAPES = 256


def _mark(index: int) -> str:
    return f"zq7mark{index}x"


def _probe(*roles: str) -> list[Message]:
    return [{"role": role, "content": _mark(index)} for index, role in enumerate(roles)]


@dataclass(frozen=True)
class Rendering:
    text: str
    answers: dict[int, Span]  # by the message's index
    notes: tuple[str, ...] = ()  # what of the row is not in the text as it was given


@dataclass(frozen=True)
class _Shape:
    """How the template frames some sequence of roles, if it treats all contents alike."""

    frames: list[str]  # the text before each message's content, and after the last
    margins: dict[int, Span]  # how far each answer reaches before and after its content


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, today: datetime.date) -> None:
        self._tokenizer = tokenizer
        self._variables = tokenizer.special_tokens_map | {"strftime_now": today.strftime}
        self._programs: dict[bool, Any] = {}  # a tokenizer may have a second template for tools
        self._shapes: dict[tuple[str, ...], _Shape | None] = {}
        self._wants_parts = False
        if _mark(0) not in self._try_text(_probe("user", "assistant")):
            self._wants_parts = True  # some vision models' templates read only lists of parts
            if _mark(0) not in self._try_text(_probe("user", "assistant")):
                self._wants_parts = False
                self._refuse()

    def _refuse(self) -> None:
        try:
            self.text(_probe("user", "assistant"))
            cause = "the chat template leaves out the user's words"
        except BadRow as error:
            cause = str(error)
        raise UserError(f"On a plain question and answer, {cause}. Check --chat_template.")

    def text(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        if self._wants_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                for message in messages
            ]
        try:
            program = self._programs.get(bool(tools)) or self._compile(tools)
            text = program.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadRow(f"the chat template fails: {str(error).rstrip('.')}") from None
        return str(text)

    def _compile(self, tools: Any) -> Any:
        # The sandboxed program that `apply_chat_template` runs. That method passes no function to
        # it, so it cannot fix the date, and it takes twice as long.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        source = self._tokenizer.get_chat_template(None, tools)
        return self._programs.setdefault(bool(tools), _compile_jinja_template(source))

    def render(self, conversation: Conversation) -> Rendering:
        messages, tools, notes = conversation.messages, conversation.tools, []
        if tools and not self._shows_tools:
            notes.append(
                "the template leaves out `tools`; --chat_template can give one that has them"
            )
        if any("tool_calls" in message for message in messages) and not self._shows_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
            notes.append(
                "the template has no form for tool calls, so they are written as JSON text"
            )
        text = self.text(messages, tools)
        answers = None if tools else self._answers_by_shape(messages, text)
        if answers is None:
            answers = self._answers_by_marks(messages, tools, text)
            notes += _left_out(messages, text)
        if not self.end_tokens:
            notes.append("the template ends no turn with a special token, so answers may not stop")
        return Rendering(text, answers, tuple(dict.fromkeys(notes)))

    @cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that end an answer: the last one, an earlier one, and a tool call."""
        added = self._tokenizer.added_tokens_decoder.values()
        special = sorted({token.content for token in added if token.content.strip()}, key=len)
        pattern = re.compile("|".join(map(re.escape, reversed(special))) or "(?!)")
        last = self._try_text(_probe("user", "assistant")).partition(_mark(1))[2]
        earlier = self._try_text(_probe("user", "assistant", "user")).partition(_mark(1))[2]
        found = pattern.findall(last)[:1] + pattern.findall(earlier.partition(_mark(2))[0])[:1]
        after_call = pattern.findall(self._call_probe.partition(_mark(1))[2])
        if found and not set(after_call) & set(found) and after_call:
            found.append(after_call[-1])
        return list(dict.fromkeys(found))

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        words = self._try_text(_probe("user", "assistant")).partition(_mark(1))[2].strip()
        return re.compile(
            "|".join(map(re.escape, self.end_tokens or filter(None, [words]))) or "(?!)"
        )

    @cached_property
    def _header(self) -> str:
        """What comes before every answer."""
        plain, prompt = (self._try_text(_probe("user"), prompt=value) for value in (False, True))
        dialogue = self._try_text(_probe("user", "assistant", "user", "assistant"))
        lead = commonprefix([text.partition(_mark(0))[2] for text in (prompt, dialogue)])
        return lead.removeprefix(plain.partition(_mark(0))[2]) or lead

    @cached_property
    def _shows_tools(self) -> bool:
        return "probe_tool" in self._try_text(_probe("user", "assistant"), [_PROBE_TOOL])

    @cached_property
    def _call_probe(self) -> str:
        function = {"name": _mark(1), "arguments": {}}
        call = {"type": "function", "id": "call00001", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._try_text([*_probe("user"), answer], [_PROBE_TOOL])

    @cached_property
    def _shows_calls(self) -> bool:
        return _mark(1) in self._call_probe

    @cached_property
    def _call_opener(self) -> str:
        """Granite's template asks for its token and then a JSON list, but prints no calls."""
        return "<|tool_call|>" if "<|tool_call|>" in str(self._tokenizer.chat_template) else ""

    def _try_text(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        try:
            return self.text(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        calls = self._call_opener + json.dumps(functions, ensure_ascii=False, default=str)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}

    def _answers_by_shape(self, messages: list[Message], text: str) -> dict[int, Span] | None:
        """The quick way: if the text is just the known frames around the contents, add lengths."""
        if any(len(message) > 2 for message in messages):
            return None
        roles = tuple(message["role"] for message in messages)
        if (shape := self._shapes.get(roles)) is None and roles not in self._shapes:
            shape = self._shape_of(roles)
            if len(self._shapes) < _MAX_SHAPES:
                self._shapes[roles] = shape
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

    def _shape_of(self, roles: tuple[str, ...]) -> _Shape | None:
        messages = [{"role": role, "content": f"zq7slot{n}x"} for n, role in enumerate(roles)]
        text = self._try_text(messages)
        slots = list(re.finditer(r"zq7slot\d+x", text))
        if [slot[0] for slot in slots] != [message["content"] for message in messages]:
            return None
        margins = {
            index: (slots[index].start() - start, stop - slots[index].end())
            for index, (start, stop) in self._answers_by_marks(messages, None, text).items()
        }
        return _Shape(re.split(r"zq7slot\d+x", text), margins)

    def _answers_by_marks(self, messages: list[Message], tools: Any, text: str) -> dict[int, Span]:
        marked = [_with_mark(message, index) for index, message in enumerate(messages)]
        unmarked, ends = _take_marks(self._try_text(marked, tools))
        if unmarked != text:  # the template looks at how a content ends; go by headers alone
            ends = {}
        answers: dict[int, Span] = {}
        leads: dict[str, str] = {}
        position = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                if message["role"] != "system" or index + 1 not in ends:
                    position = max(position, ends.get(index, 0))
                continue
            before = messages[index - 1]["role"] if index else "system"
            start = None
            if before in ("user", "tool") and index - 1 in ends:
                if before not in leads or not text.startswith(leads[before], position):
                    prompt = self._try_text(marked[:index], tools, prompt=True)
                    leads[before] = prompt.partition(_mark(index - 1))[2]
                lead = leads[before]
                # A prompt may open a thinking block that an earlier turn does not have.
                shared = commonprefix([lead, text[position : position + len(lead)]])
                if shared == lead != "":
                    start = position + len(lead)
            if start is None:
                start = self._after_header(text, position, ends.get(index, len(text)), index)
            limit = min((end for later, end in ends.items() if later > index), default=len(text))
            inside = max(start, ends.get(index, start))
            if ending := self._ending.search(text, inside, max(limit, inside)):
                position = ending.end()
            elif index == len(messages) - 1:
                position = max(inside, len(text.rstrip()))
            elif index in ends or not message["content"].strip():
                position = inside
            else:
                raise BadRow(f"cannot find where turn {index + 1} ends in the template's text")
            answers[index] = (start, position)
        return answers

    def _after_header(self, text: str, position: int, limit: int, index: int) -> int:
        found = text.find(self._header, position, limit) if self._header else -1
        if found < 0:
            raise BadRow(f"cannot find where turn {index + 1} starts in the template's text")
        return found + len(self._header)


def _with_mark(message: Message, index: int) -> Message:
    """The mark goes last, but before any whitespace that the template may trim."""
    if calls := message.get("tool_calls"):
        function = calls[-1]["function"]
        last = calls[-1] | {"function": function | {"name": function["name"] + _mark(index)}}
        return message | {"tool_calls": [*calls[:-1], last]}
    content = message["content"]
    words = content.rstrip()
    return message | {"content": words + _mark(index) + content[len(words) :]} if words else message


def _take_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text without its marks, and where each one first was."""
    ends: dict[int, int] = {}
    removed = 0
    for mark in _MARK.finditer(marked):
        ends.setdefault(int(mark[1]), mark.start() - removed)
        removed += len(mark[0])
    return _MARK.sub("", marked), ends


def _left_out(messages: list[Message], text: str) -> list[str]:
    def shown(words: str) -> bool:
        words = words.strip()
        return words in text or json.dumps(words, ensure_ascii=False)[1:-1] in text

    notes = []
    for message in messages:
        content, reasoning = message["content"], message.get("reasoning_content", "")
        if message["role"] == "assistant" and (thinking := _THINKING.search(content)):
            content, reasoning = content[thinking.end() :], thinking[1]
        if not shown(reasoning):
            notes.append("the template leaves out the reasoning of some turns")
        if not shown(content):
            notes.append(f"the template leaves out or changes the text of {message['role']} turns")
    return notes
