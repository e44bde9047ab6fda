"""Runs a model's chat template, and learns its habits by rendering small conversations."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from plait.data.conversation import Message
from plait.data.records import BadRow
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Letters and digits only, so that trimming and JSON escaping leave a mark as it is.
MARK = re.compile(r"zq7mark(\d+)x")
MEDIA_MARK = re.compile(r"zq7(image|video)x")
# `<think>` and `</think>` start alike, and an answer that has reasoning closes the block later.
_UNSURE_END = re.compile(r"(</?\w*|</think>\s*)\Z")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


def mark(index: int) -> str:
    return f"zq7mark{index}x"


def media_mark(kind: str) -> str:
    return f"zq7{kind}x"


def after_mark(text: str, index: int) -> str:
    return text.partition(mark(index))[2]


def shared_length(left: Sequence[object], right: Sequence[object]) -> int:
    """The length of the longest common start."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(left), len(right)))


def _dialogue(turns: int) -> list[Message]:
    return [{"role": ("user", "assistant")[n % 2], "content": mark(n)} for n in range(turns)]


def _any_of(words: Sequence[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, words), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _with_parts(message: Message) -> Message:
    if not isinstance(message["content"], str):
        return message
    pieces = MEDIA_MARK.split(message["content"])  # text, kind, text, …
    parts = [
        {"type": piece} if n % 2 else {"type": "text", "text": piece}
        for n, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
    return message | {"content": parts}


def _with_openai_calls(message: Message) -> Message:
    """Arguments as a JSON string, and no content as null."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return (
        message | {"tool_calls": calls, "content": message["content"] or None} if calls else message
    )


class ChatTemplate:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        today: datetime.date,
        placeholders: Mapping[str, str] | None = None,
    ) -> None:
        """`placeholders`: what a vision model's template writes for an image and a video."""
        self._tokenizer, self._placeholders = tokenizer, placeholders or {}
        self._variables = tokenizer.special_tokens_map | {"strftime_now": today.strftime}
        self._programs: dict[bool, Any] = {}  # a tokenizer may have a second template for tools
        self._dialect: Callable[[Message], Message] | None = None
        # Some vision models read only lists of parts, and DeepSeek's only OpenAI's calls.
        if not self._adopt(_with_parts, lambda: mark(0) in self.text_or_nothing(_dialogue(2))):
            try:
                self.text(_dialogue(2))
                cause = "the chat template leaves out the user's words"
            except BadRow as error:
                cause = str(error)
            raise UserError(f"On a plain question and answer, {cause}. Check --chat_template.")
        self.shows_calls = self._adopt(_with_openai_calls, lambda: mark(1) in self._call_probe())

    def _adopt(self, dialect: Callable[[Message], Message], works: Callable[[], bool]) -> bool:
        """Spell messages in this dialect from now on, if that is what makes a probe work."""
        if works():
            return True
        before, self._dialect = self._dialect, dialect
        if not (found := works()):
            self._dialect = before
        return found

    def text(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """A media mark is shown to the template as a typed part, and comes back as the mark."""
        marked = [bool(self._placeholders and MEDIA_MARK.search(m["content"])) for m in messages]
        if not (any(marked) and self._shows_media):
            return self._render(messages, tools, prompt)
        typed = [_with_parts(m) if has else m for m, has in zip(messages, marked, strict=True)]
        text = self._render(typed, tools, prompt)
        for kind, placeholder in self._placeholders.items():
            text = text.replace(placeholder, media_mark(kind))
        return text

    @cached_property
    def _shows_media(self) -> bool:
        question = _with_parts({"role": "user", "content": media_mark("image") + mark(0)})
        try:
            return self._placeholders["image"] in self._render([question], None, prompt=False)
        except BadRow:
            return False

    def _render(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        if self._dialect:
            messages = list(map(self._dialect, messages))
        try:
            program = self._programs.get(bool(tools)) or self._compile(tools)
            text: str = program.render(
                self._variables,
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=prompt,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            line = f" at its line {error.lineno}" if hasattr(error, "lineno") else ""
            raise BadRow(f"the chat template fails{line}: {str(error).rstrip('.')}") from None
        return text

    def text_or_nothing(
        self, messages: list[Message], tools: Any = None, *, prompt: bool = False
    ) -> str:
        try:
            return self.text(messages, tools, prompt=prompt)
        except BadRow:
            return ""

    def _compile(self, tools: Any) -> Any:
        # The sandboxed program that `apply_chat_template` runs. That method passes no function to
        # it, so it cannot fix the date, and it takes twice as long.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        source = self._tokenizer.get_chat_template(None, tools)
        return self._programs.setdefault(bool(tools), _compile_jinja_template(source))

    @cached_property
    def end_tokens(self) -> list[str]:
        """The special tokens that end an answer: the last one, an earlier one, and a tool call."""
        special = _any_of(
            [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        )
        between = after_mark(self.text_or_nothing(_dialogue(3)), 1).partition(mark(2))[0]
        found = special.findall(self._closing)[:1] + special.findall(between)[:1]
        after_call = special.findall(after_mark(self._call_probe(), 1))
        if found and not set(after_call) & set(found):
            found += after_call[-1:]
        return list(dict.fromkeys(found))

    @cached_property
    def ending(self) -> re.Pattern[str]:
        """Matches the end of an answer, which is plain words in a template without such tokens."""
        return _any_of(self.end_tokens or [self._closing.strip()])

    @cached_property
    def ends_last_answer(self) -> bool:
        return any(token in self._closing for token in self.end_tokens)

    @cached_property
    def header(self) -> str:
        """What comes before every answer: the generation prompt, less what only the last has."""
        plain = after_mark(self.text_or_nothing(_dialogue(1)), 0)
        prompt = after_mark(self.text_or_nothing(_dialogue(1), prompt=True), 0)
        lead = prompt[: shared_length(prompt, after_mark(self.text_or_nothing(_dialogue(4)), 0))]
        return _UNSURE_END.sub("", lead.removeprefix(plain) or lead)

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self.text_or_nothing(_dialogue(2), [_PROBE_TOOL])

    @cached_property
    def call_opener(self) -> str:
        """Granite's template asks for this token and then a JSON list, but prints no calls."""
        return "<|tool_call|>" if "<|tool_call|>" in str(self._tokenizer.chat_template) else ""

    @cached_property
    def _closing(self) -> str:
        return after_mark(self.text_or_nothing(_dialogue(2)), 1)

    def _call_probe(self) -> str:
        function = {"name": mark(1), "arguments": {}}
        call = {"type": "function", "id": "call00001", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self.text_or_nothing([*_dialogue(1), answer], [_PROBE_TOOL])
