"""Tokenises rows of several documents. In the corpus such a row is one document, with parts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from plait.config.task import Task
from plait.data.conversation import Conversation
from plait.data.corpus import Corpus, Tally
from plait.data.encode import Chat, Encoder, corpus_of
from plait.data.media.placing import Placed
from plait.data.records import BadRow, Record, is_valid_text
from plait.data.supervision import WeightedSpan
from plait.data.task_rows import Part, read_group

GROUPS = "groups"


class TaskEncoder(Encoder):
    def __init__(self, task: Task, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.task = task

    def kind_of(self, records: Iterable[Record]) -> str:
        return GROUPS

    def encode(self, records: list[Record], kind: str) -> tuple[Corpus, Tally]:
        tally = Tally(kind)
        tokens: list[int] = []
        spans: list[WeightedSpan] = []
        placed: list[Placed] = []
        ends, part_ends, label_ends, labels = [], [], [], bytearray()
        for record in records:
            notes: set[str] = set()
            try:
                group, usage = read_group(record, self._renames, self.task)
                parts = [self._part_tokens(part, record, tally, notes) for part in group.parts]
            except BadRow as error:
                self._reject(record, error, tally)
                continue
            for ids, learnt, chat in parts:
                placed += self._placed(chat, ids, len(tokens)) if chat else []
                spans += [(len(tokens) + a, len(tokens) + b, w) for a, b, w in learnt if a < b]
                tokens += ids
                part_ends.append(len(tokens))
            labels += json.dumps(group.label).encode()
            ends.append(len(tokens))
            label_ends.append(len(labels))
            tally.formats[group.format] += 1
            tally.notes.update(notes)
            tally.columns |= usage
            if self.task == "seq_cls":
                tally.count_label(group.label)

        corpus = replace(
            corpus_of(tokens, ends, spans),
            part_ends=np.array(part_ends, np.int64),
            labels=np.frombuffer(labels, np.uint8),
            label_ends=np.array(label_ends, np.int64),
        )
        return self._finished(corpus, placed, tally), tally

    def _part_tokens(
        self, part: Part, record: Record, tally: Tally, notes: set[str]
    ) -> tuple[list[int], list[WeightedSpan], Chat | None]:
        if not isinstance(part, Conversation):
            texts = [part] if isinstance(part, str) else list(part)
            _check_text("".join(texts))
            return list(self.tokenizer.encode(*texts, verbose=False)), [], None
        chat, found = self._render(part, record, tally)
        _check_text(chat.text)
        notes.update(found)
        ids, spans = self._chat_tokens(chat, self._tokenise([chat.text], "conversations")[0])
        return ids, spans if self.task == "dpo" else [], chat


def _check_text(text: str) -> None:
    if not is_valid_text(text):
        raise BadRow("the text is not valid UTF-8, or has half of a \\u escape pair")
