"""`plait chat`."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from plait.cli.settings import read_settings
from plait.config import ChatConfig
from plait.errors import UserError

if TYPE_CHECKING:
    from plait.train.generation import Chat


def run(command: str, flags: Sequence[str]) -> int:
    config = read_settings(ChatConfig, command, flags)

    from plait.train.devices import determinism
    from plait.train.generation import Chat

    with determinism(config):
        _talk(Chat(config), config)
    return 0


def _talk(chat: "Chat", config: ChatConfig) -> None:
    for note in chat.notes:
        print(f"note: {note}", file=sys.stderr)
    for prompt in config.prompt:
        if len(config.prompt) > 1:
            print(f">>> {prompt}")
        _show(chat.answer(prompt, config.images))
        chat.reset()
    images = list(config.images)
    for line in [] if config.prompt else _lines():
        if line == "/clear":
            chat.reset()
            continue
        if line.startswith("/image "):
            images.append(line.removeprefix("/image ").strip())
            continue
        shown, images = images, []
        try:
            _show(chat.answer(line, shown))
        except UserError as error:
            if not sys.stdin.isatty():
                raise
            print(f"{error} Type /clear to start again.", file=sys.stderr)


def _show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        print("Type a message. /clear forgets the conversation, and /exit or Ctrl-D ends it.")
        print("/image FILE adds an image to the next message.")
    with suppress(EOFError):
        while (line := input(">>> " if is_typed else "").strip()) != "/exit":
            if line:
                yield line
