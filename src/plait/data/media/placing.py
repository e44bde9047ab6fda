"""Matches a conversation's media with its placeholders, and spells them out in its text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from plait.config.vision import MediaSettings
from plait.data.conversation import PLACEHOLDER, Conversation, as_list
from plait.data.media import frames
from plait.data.media.formats import MediaFormat, format_of
from plait.data.media.items import Item
from plait.data.readers.shards import data_set_folder
from plait.data.records import BadRow
from plait.data.supervision import WeightedSpan
from plait.data.template import MEDIA_MARK, media_mark
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Stamps = dict[str, list[int] | None]
SECONDS_PER_FRAME = 0.5


class Spelt(NamedTuple):
    item: Item
    text: str
    token: str


class Placed(NamedTuple):
    item: Item
    span: range  # of the tokens that spell it


def locator_for(data_file: str, vision_root: str | None) -> frames.Locator:
    """Shards come from elsewhere more often than not, so their paths are always fenced in."""
    if vision_root is not None:
        return frames.Locator(Path(vision_root), is_fence=True)
    if data_file.lower().endswith(".tar"):
        return frames.Locator(data_set_folder(Path(data_file)), is_fence=True)
    return frames.Locator(Path(data_file).parent, is_fence=False)


def sources_of(conversation: Conversation) -> list[list[tuple[str, Any]]]:
    """For each message, the kind and source of each placeholder."""
    text = "".join(message["content"] for message in conversation.messages)
    if not conversation.has_media and ("</image>" in text or "</video>" in text):
        return [[] for _ in conversation.messages]  # markup, not placeholders
    found = [
        message.get("media") or [(kind, None) for kind in PLACEHOLDER.findall(message["content"])]
        for message in conversation.messages
    ]
    listed = {kind: list(conversation.media.get(kind, ())) for kind in ("image", "video")}
    for kind, sources in listed.items():
        wanted = sum(entry == (kind, None) for entries in found for entry in entries)
        if wanted != len(sources):
            raise BadRow(
                f"the text has {wanted} <{kind}> placeholder{'s' * (wanted != 1)}, and `{kind}s` "
                f"has {len(sources)}"
            )
    return [
        [(kind, listed[kind].pop(0) if source is None else source) for kind, source in entries]
        for entries in found
    ]


def frames_of(kind: str, source: Any, locator: frames.Locator) -> list[str]:
    if kind == "image":
        return [locator.frame(source)]
    if isinstance(source, str) and not source.lstrip().startswith("["):
        raise BadRow(f"the video {source[:80]} must be a list of frames. Extract them first")
    if not (listed := as_list(source, "a video")):
        raise BadRow("a video has no frames")
    return [locator.frame(frame) for frame in listed]


@dataclass(frozen=True)
class Placer:
    format: MediaFormat
    tokenizer: PreTrainedTokenizerBase
    vision_root: str | None

    def gather(
        self, conversation: Conversation, file: str, place: str, stamps: Stamps
    ) -> list[Spelt]:
        """Checks every frame, and leaves a mark in the conversation for each item."""
        locator, spelt = locator_for(file, self.vision_root), []
        intervals = iter(conversation.frame_intervals)
        for index, sources in enumerate(sources_of(conversation)):
            marks = []
            for kind, source in sources:
                found = frames_of(kind, source, locator)
                paths = (frame for frame in found if not frame.startswith(frames.EMBEDDED))
                stamps |= {path: frames.stamp_of(Path(path)) for path in paths}
                interval = next(intervals, SECONDS_PER_FRAME) if kind == "video" else 0
                if kind in self.format.tokens:
                    marks.append(media_mark(kind))
                    spelt.append(self._spell(kind, found, interval, place))
                else:  # a model without videos sees their frames as images
                    marks.append(media_mark("image") * len(found))
                    spelt += [self._spell("image", [frame], 0, place) for frame in found]
            if marks:
                message = conversation.messages[index]
                texts = PLACEHOLDER.split(message["content"])[::2]
                content = "".join(map("".join, zip(texts, [*marks, ""], strict=True)))
                rest = {key: value for key, value in message.items() if key != "media"}
                conversation.messages[index] = rest | {"content": content}
        return spelt

    def _spell(self, kind: str, found: list[str], interval: float, place: str) -> Spelt:
        token, token_id = self.format.tokens[kind], self.format.token_ids[kind]
        if self._ids_of(token) != [token_id]:
            raise UserError(f"The tokenizer lacks the model's {kind} token, number {token_id}.")
        sizes, checksums = zip(*map(frames.inspect, found), strict=True)
        text, grid = self.format.spell(kind, sizes[0], [n * interval for n in range(len(found))])
        return Spelt(Item(place, found, list(checksums), grid, token_id), text, token)

    def expand(
        self, text: str, spans: Sequence[WeightedSpan], spelt: Sequence[Spelt]
    ) -> tuple[str, list[WeightedSpan]]:
        """The text with each item for its mark, and the same spans but for the items."""
        marks = list(MEDIA_MARK.finditer(text))
        if len(marks) != len(spelt):
            raise BadRow(f"the chat template shows {len(marks)} of {len(spelt)} images and videos")
        if token := next((each.token for each in spelt if each.token in text), None):
            raise BadRow(f"the text holds {token}, which only an image or video may")
        expanded, moved, start = "", [], 0
        for stop, after, inserted in (
            *((*mark.span(), each.text) for mark, each in zip(marks, spelt, strict=True)),
            (len(text), len(text), ""),
        ):
            shift = len(expanded) - start
            inside = ((max(a, start), min(b, stop), weight) for a, b, weight in spans)
            moved += [(a + shift, b + shift, weight) for a, b, weight in inside if a < b]
            expanded, start = expanded + text[start:stop] + inserted, after
        return expanded, moved

    def find(self, ids: Sequence[int], spelt: Sequence[Spelt], offset: int = 0) -> Iterator[Placed]:
        tokens, start = np.array(ids), 0
        for item, text, token in spelt:
            places = start + np.flatnonzero(tokens[start:] == item.token_id)[: math.prod(item.grid)]
            before, after = text.partition(token)[0], text.rpartition(token)[2]
            first = max(start, places[0] - len(self._ids_of(before)))
            start = places[-1] + 1 + len(self._ids_of(after))
            yield Placed(item, range(offset + first, offset + start))

    def _ids_of(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def placer_for(
    model_config: Any, folder: Path, tokenizer: PreTrainedTokenizerBase, settings: MediaSettings
) -> Placer | None:
    """From transformers' config and the model's folder. None for a model that reads text only."""
    root = settings.vision_root
    if root is not None and not Path(root).is_dir():
        raise UserError(f"--vision_root {root}: no such folder.")
    format = format_of(model_config, folder, tokenizer, settings.max_pixels)
    return Placer(format, tokenizer, root) if format else None
