"""Turns a chunk of records into tokens, and into the spans of them that are learnt."""

from __future__ import annotations

import datetime
import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.config.data import DataSettings
from plait.config.task import Task
from plait.data.conversation import Conversation
from plait.data.corpus import Corpus, Tally
from plait.data.media.frames import BadFrame
from plait.data.media.placing import Placed, Placer, Spelt
from plait.data.media.table import MediaTable
from plait.data.records import BadRow, ContentError, Passage, Record, is_valid_text
from plait.data.render import render
from plait.data.routes import RouteShape
from plait.data.rows import Row, Tokens, checked_renames, read_row
from plait.data.supervision import WeightedSpan, has_empty_answer, learnt_spans
from plait.data.template import ChatTemplate, shared_length
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CONVERSATIONS, TEXT, TOKEN_IDS = "conversations", "text", "token ids"
_KINDS = {Conversation: CONVERSATIONS, Passage: TEXT, Tokens: TOKEN_IDS}
_CHARACTERS_PER_ROW = 4096


@dataclass(frozen=True)
class Chat:
    text: str
    spans: list[WeightedSpan]  # in characters
    media: list[Spelt]


def in_chunks(records: Iterable[Record], rows: int) -> Iterator[list[Record]]:
    """Up to `rows` records at a time, and fewer if they are long, to bound memory."""
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += record.size
        if len(chunk) == rows or size >= rows * _CHARACTERS_PER_ROW:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def corpus_of(tokens: list[int], ends: list[int], spans: list[WeightedSpan]) -> Corpus:
    table = np.array(spans, np.float64).reshape(-1, 3)
    return Corpus(
        np.array(tokens, np.int32),
        np.array(ends, np.int64),
        table[:, 0].astype(np.int64),
        table[:, 1].astype(np.int64),
        table[:, 2].astype(np.float32),
    )


class Encoder:
    task: Task = "causal_lm"

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        today: datetime.date,
        placer: Placer | None = None,
        routes: RouteShape | None = None,
    ) -> None:
        self.placer, self._routes = placer, routes
        self.route_shape = (routes.layers, routes.top_k) if routes else None
        self.tokenizer, self.vocab_size, self._today = tokenizer, vocab_size, today
        self._renames = checked_renames(settings.columns)
        self._strict, self._system = settings.strict, settings.system
        self._loss_scale = "all" if settings.stage == "pt" else settings.loss_scale
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # This call also clears any truncation or padding that was saved with the tokenizer.
        framed, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        self._opening = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the tokens and weights, but for the data."""
        tokenizer, template = self.tokenizer, str(self.tokenizer.chat_template)
        rules = self._backend.to_str() if self._backend else sorted(tokenizer.get_vocab().items())
        parts = [rules, type(tokenizer).__name__, sorted(tokenizer.special_tokens_map.items())]
        parts += [self._opening, template, "strftime_now" in template and self._today]
        parts += [self._renames, self._system, self._loss_scale, self._routes, self.task]
        parts += self.placer.format.identity() if self.placer else []
        return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(
            self.tokenizer, self._today, self.placer.format.placeholders if self.placer else None
        )

    def kind_of(self, records: Iterable[Record]) -> str:
        """What a data set holds, by its first readable row."""
        for record in records:
            try:
                return _KINDS[type(read_row(record, self._renames)[0])]
            except BadRow as error:
                self._reject(record, error, Tally())
        return TEXT

    def encode(self, records: list[Record], kind: str) -> tuple[Corpus, Tally]:
        """If the last record is a passage that goes on, no document ends with the last token."""
        tally = Tally(kind)
        rows: list[Chat | Passage | Tokens] = []
        for record in records:
            try:
                rows.append(self._prepare(record, kind, tally))
            except BadRow as error:
                self._reject(record, error, tally)

        encodings = iter(
            self._tokenise([row.text for row in rows if not isinstance(row, Tokens)], kind)
        )
        tokens: list[int] = []
        ends: list[int] = []
        spans: list[WeightedSpan] = []
        placed: list[Placed] = []
        for row in rows:
            if isinstance(row, Chat):
                ids, learnt = self._chat_tokens(row, next(encodings))
                placed += self._placed(row, ids, len(tokens))
            elif isinstance(row, Passage):
                ids, learnt = self._passage_tokens(row, next(encodings))
            else:
                ids, learnt = row.ids.tolist(), _runs(row.weights)
            offset = len(tokens)
            spans += [(offset + a, offset + b, weight) for a, b, weight in learnt if a < b]
            tokens += ids
            if not isinstance(row, Passage) or row.last:
                ends.append(len(tokens))

        routes = [row.routes.ravel() for row in rows if self._routes and isinstance(row, Tokens)]
        corpus = replace(
            corpus_of(tokens, ends, spans),
            routes=np.concatenate([np.zeros(0, np.int16), *routes]),
            route_shape=self.route_shape,
        )
        return self._finished(corpus, placed, tally), tally

    def _finished(self, corpus: Corpus, placed: list[Placed], tally: Tally) -> Corpus:
        tally.largest_id, tally.media = int(corpus.tokens.max(initial=0)), len(placed)
        return replace(
            corpus, media=MediaTable.of(self.placer.format, placed) if self.placer else None
        )

    def _placed(self, chat: Chat, ids: list[int], offset: int) -> list[Placed]:
        return list(self.placer.find(ids, chat.media, offset)) if self.placer and chat.media else []

    def _reject(self, record: Record, error: BadRow, tally: Tally) -> None:
        message = f"{record.place}: {error}{'' if str(error).endswith('?') else '.'}"
        if self._strict:
            kind = UserError if isinstance(error, BadFrame) else ContentError
            raise kind(f"{message}\nTo skip bad rows and count them, pass --strict false.")
        tally.bad_rows += 1
        tally.first_errors.append(message)

    def _prepare(self, record: Record, kind: str, tally: Tally) -> Chat | Passage | Tokens:
        row, found = read_row(record, self._renames)
        self._check(row, kind)
        prepared, notes = (
            self._render(row, record, tally) if isinstance(row, Conversation) else (row, [])
        )
        if self._routes is not None:
            given, tokens = (row.routes, len(row.ids)) if isinstance(row, Tokens) else (None, 0)
            routes = self._routes.checked(given, tokens)
            assert isinstance(prepared, Tokens)
            prepared = replace(prepared, routes=routes)
        elif isinstance(row, Tokens) and row.routes is not None:
            notes = ["`routed_experts` is replayed only in training with --router_replay_mode R3"]
        if not isinstance(prepared, Tokens) and not is_valid_text(prepared.text):
            raise BadRow("the text is not valid UTF-8, or has half of a \\u escape pair")
        if not isinstance(row, Passage) or row.first:
            tally.formats[found.name] += 1
        for note in notes:
            tally.notes[note] += 1
        tally.columns |= found.usage
        return prepared

    def _check(self, row: Row, kind: str) -> None:
        if _KINDS[type(row)] != kind:
            raise BadRow(
                f"this row reads as {_KINDS[type(row)]}, and the first as {kind}. If no column is "
                "missing, give each kind its own file after --dataset"
            )
        if isinstance(row, Tokens) and row.ids.max(initial=0) >= self.vocab_size:
            raise BadRow(
                f"token id {row.ids.max()} is outside the model's vocabulary of {self.vocab_size:,}"
            )

    def _render(
        self, conversation: Conversation, record: Record, tally: Tally
    ) -> tuple[Chat, list[str]]:
        media: list[Spelt] = []
        if self.placer is not None:
            media = self.placer.gather(conversation, record.file, record.place, tally.stamps)
        elif conversation.has_media:
            raise BadRow(
                "the row has images or videos, and this model reads text only. To train without "
                """a column of them, pass --columns '{"images": "_"}'"""
            )
        conversation.default_system(self._system)
        rendering = render(self._template, conversation)
        spans, notes = learnt_spans(conversation, rendering, self._loss_scale), rendering.notes
        if has_empty_answer(conversation):
            notes = [*notes, "an answer is empty, which teaches the model to say nothing"]
        if self.placer is None or not media:
            return Chat(rendering.text, spans, []), notes
        return Chat(*self.placer.expand(rendering.text, spans, media), media), notes

    def _tokenise(self, texts: list[str], kind: str) -> list[Any]:
        if self._backend is None:
            return [self._ids_of(text) for text in texts]
        # Only conversations need to know which characters each token came from.
        backend = self._backend
        encode = backend.encode_batch if kind == CONVERSATIONS else backend.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))

    def _ids_of(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _chat_tokens(self, chat: Chat, encoding: Any) -> tuple[list[int], list[WeightedSpan]]:
        """A token is learnt if any of its characters is."""
        ids = encoding.ids if self._backend else encoding
        spans, floor = [], 0
        for start, stop, weight in chat.spans:
            if self._backend:
                places, characters = range(len(ids)), encoding.token_to_chars
                first = bisect_right(places, start, floor, key=lambda n: characters(n)[1])
                floor = bisect_left(places, (stop, stop), first, key=characters)
            else:  # a tokenizer written in Python has no offsets
                first = max(floor, shared_length(ids, self._ids_of(chat.text[:start])))
                floor = min(len(ids), len(self._ids_of(chat.text[:stop])))
            spans.append((first, floor, weight))
        return ids, spans

    def _passage_tokens(self, row: Passage, encoding: Any) -> tuple[list[int], list[WeightedSpan]]:
        ids, end = encoding.ids if self._backend else encoding, self.tokenizer.eos_token_id
        if end is None:
            raise UserError(
                "The tokenizer has no eos_token to end documents with. Set one in "
                "tokenizer_config.json, or give another --tokenizer."
            )
        if row.first and row.last and not row.text.strip():
            return [], []
        if row.first and ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        if row.last and ids[-1:] != [end]:
            ids.append(end)
        return ids, [(0, len(ids), 1.0)]


def _runs(weights: np.ndarray) -> list[WeightedSpan]:
    """The runs of equal weights that are not 0."""
    edges = np.flatnonzero(np.diff(weights, prepend=0, append=0)).tolist()
    return [(a, b, weights[a]) for a, b in pairwise(edges) if weights[a]]
