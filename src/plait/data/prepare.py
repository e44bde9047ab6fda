"""Puts a run's data together from its settings."""

from __future__ import annotations

import datetime
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from plait.batch import Sample
from plait.config import Config, EvalConfig
from plait.data.cache import Tokenised, digest_of, load_tokenised
from plait.data.corpus import Positions
from plait.data.encode import CONVERSATIONS, Encoder
from plait.data.media.placing import Placer
from plait.data.packing import lengths_of
from plait.data.report import (
    CLOSE,
    OPEN,
    Account,
    check_usable,
    check_vocabulary,
    describe,
    show_example,
    warning,
)
from plait.data.routes import RouteShape
from plait.data.rows import column_name
from plait.data.samples import Sampler, Samples
from plait.data.schedule import Batch, Cursor, Schedule
from plait.data.sources import Source, find_sources
from plait.data.stream import Stream, StreamSchedule
from plait.data.task_encode import TaskEncoder
from plait.data.tokenizer import FALLBACK_TEMPLATE
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Data:
    """A run's batches. They are the same on every rank."""

    max_length: int
    fingerprint: str  # of the training data's tokens, not of its paths
    training: list[Account]
    validation: list[Account]
    _schedule: Schedule | StreamSchedule | None
    _config: Config | EvalConfig
    _tokenizer: PreTrainedTokenizerBase

    @property
    def names(self) -> tuple[str, ...]:
        """Each training set's name. `Example.source` indexes these."""
        return tuple(account.source.name for account in self.training)

    @property
    def val_names(self) -> tuple[str, ...]:
        return tuple(account.source.name for account in self.validation)

    @property
    def total_steps(self) -> int | None:
        """None when streaming by epochs."""
        return self._schedule.total_steps if self._schedule else 0

    def train_batches(self, cursor: Cursor | None = None) -> Iterator[Batch]:
        """From the start, or from after the batch that had this cursor, to the end of the run."""
        return self._schedule.batches(cursor) if self._schedule else iter(())

    def val_batches(self) -> Iterator[list[Sample]]:
        """Every validation row once, in file order. They are never packed."""
        sets = [account.samples for account in self.validation if account.samples]
        samples = (found[index] for found in sets for index in range(len(found)))
        while batch := list(islice(samples, self._config.global_batch_size)):
            yield batch

    def counts(self) -> list[Text]:
        """Rows kept and dropped, and warnings. When streaming, these grow as the run goes on."""
        lines: list[Text] = []
        for account in self.training:
            lines += describe(account, "Data", self.max_length, self._config.packing)
        for account in self.validation:
            lines += describe(account, "Validation", self.max_length, packed=False)
        return lines + [warning(message) for message in self._warnings()]

    def summary(self) -> list[RenderableType]:
        """The counts, and one shortened example."""
        samples = [*self.training, *self.validation][0].samples
        assert samples is not None
        example = samples[0][0]
        key = f"{OPEN}learnt{CLOSE}" if example.weights.any() else "first document"
        key = f"label {example.label!r}" if self._config.task == "seq_cls" else key
        shown = show_example(example, self._tokenizer, limit=160)
        return [*self.counts(), Text.assemble(("Example ", "bold"), f"({key}): ", shown)]

    def _has_short_windows(self) -> bool:
        pieces = [account.samples.pieces for account in self.training if account.samples]
        return any(np.median(lengths_of(some)) < self.max_length / 2 for some in pieces)

    def _warnings(self) -> Iterator[str]:
        config = self._config
        tallies = [account.tally for account in (*self.training, *self.validation)]
        seen = {column_name(column) for tally in tallies for column in tally.columns}
        for column in config.columns:
            if column_name(column) not in seen:
                yield f"--columns renames {column!r}, which no row has."
        for flag in ("max_pixels", "vision_root"):
            if getattr(config, flag) is not None and not any(tally.media for tally in tallies):
                yield f"--{flag} has no effect, since the data holds no images."
        if config.max_pixels is None and any(tally.media for tally in tallies):
            for name in filter(os.environ.get, ("MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM")):
                yield f"ms-swift's ${name} is not read. Give --max_pixels."
        if config.stage == "pt" and not config.packing and self._has_short_windows():
            yield "most documents are shorter than --max_length. --packing true fills every window."
        texts = all(tally.formats.keys() <= {"text", "retrieval"} for tally in tallies)
        if texts if config.task != "causal_lm" else all(t.kind != CONVERSATIONS for t in tallies):
            for flag in ("system", "loss_scale"):
                if getattr(config, flag) not in (None, "default", "all"):
                    yield f"--{flag} has no effect, since the data holds no conversations."
        elif self._tokenizer.chat_template == FALLBACK_TEMPLATE:
            yield (
                "the model has no chat template, so a plain 'User: … Assistant: …' one is used "
                "and exported. --chat_template gives your own."
            )


def prepare_data(
    config: Config | EvalConfig,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_positions: int,
    vocab_size: int,
    today: datetime.date,
    train: bool = True,
    show_progress: bool = True,
    routes: RouteShape | None = None,
    placer: Placer | None = None,
) -> Data:
    """Check, tokenise and order the data. Any number of processes may call this at once.

    With `train` false there is only validation data: --val_dataset, or else the held-out part of
    --dataset, or else all of it. `today` is the date that chat templates see.
    With `routes`, each training row must bring its own. Without `placer`, no row may have media.
    """
    if not config.dataset and (train or not config.val_dataset):
        flag = "--dataset" if train else "--val_dataset"
        raise UserError(f"{flag} is required: a file, a folder, a glob or a hub data set.")
    max_length = config.max_length or min(_DEFAULT_MAX_LENGTH, max_positions)
    encoder = Encoder(config, tokenizer, vocab_size, today, placer, routes)
    if config.task != "causal_lm":
        encoder = TaskEncoder(config.task, config, tokenizer, vocab_size, today, placer)
    loader = _Loader(config, encoder, Sampler(config, max_length, config.seed), show_progress)

    # Every name is checked before any file is tokenised.
    val_sources = find_sources(config.val_dataset, "--val_dataset")
    sources = []
    if train or not val_sources:
        sources = find_sources(config.dataset, "--dataset", streaming=train and config.streaming)

    schedule = None
    if train:
        assert isinstance(config, Config)
        schedule = (
            loader.stream(sources, config) if config.streaming else loader.load(sources, config)
        )
    loader.encoder = Encoder(config, tokenizer, vocab_size, today, placer) if routes else encoder
    for index, source in enumerate(val_sources if train or val_sources else sources):
        loader.add_validation(source, index, config.held_out_share)
    fingerprint = digest_of([max_length, loader.contents])[:32]
    return Data(
        max_length, fingerprint, loader.training, loader.validation, schedule, config, tokenizer
    )


class _Loader:
    """Gathers the accounts of the data sets, and what the fingerprint is made of."""

    def __init__(
        self, config: Config | EvalConfig, encoder: Encoder, sampler: Sampler, show_progress: bool
    ) -> None:
        self._config, self.encoder, self._sampler = config, encoder, sampler
        self._show_progress = show_progress
        self.training: list[Account] = []
        self.validation: list[Account] = []
        self.contents: list[object] = []

    def load(self, sources: list[Source], config: Config) -> Schedule:
        return Schedule([self.add_training(source, n) for n, source in enumerate(sources)], config)

    def stream(self, sources: list[Source], config: Config) -> StreamSchedule:
        if (config.num_train_epochs or 1) % 1:
            raise UserError(
                "--streaming true does not know an epoch's length: give a whole "
                "--num_train_epochs, or --train_iters."
            )
        streams = []
        for index, source in enumerate(sources):
            if source.is_indexed:
                raise UserError(
                    f"{source.spec} is read from disk as needed anyway: leave out --streaming."
                )
            if source.is_plain_text and source.rows:
                raise UserError(
                    f"{source.spec}#{source.rows}: a streamed text file has no rows to count."
                )
            streams.append(Stream(source, index, self.encoder, self._sampler, config))
            self.training.append(streams[-1].account)
            self.contents.append([source.content_digest(), self.encoder.identity, source.rows])
        return StreamSchedule(streams, config)

    def add_training(self, source: Source, index: int) -> Samples:
        """Its held-out rows, if any, become a validation set."""
        found, rows, held_out = self._rows(source, self._config.held_out_share)
        if len(held_out) and not len(rows):
            raise UserError(
                f"{source.spec}: --split_dataset_ratio leaves no row to train on. "
                "Lower it, or give --val_dataset."
            )
        samples = self._samples(found, rows, index, pack=self._config.packing)
        self.training.append(self._checked(Account(source, found.tally, samples.counts, samples)))
        self.contents.append([found.digest, source.rows])
        if len(held_out):
            scored = self._samples(found, held_out, index)
            account = Account(source, found.tally, scored.counts, scored, held_out=True)
            self.validation.append(self._checked(account))
        return samples

    def add_validation(self, source: Source, index: int, held_out_share: float) -> None:
        """The held-out rows, or with a share of 0 all rows."""
        found, rows, held_out = self._rows(source, held_out_share)
        chosen = held_out if held_out_share else rows[rows[:, 0].argsort()]
        scored = self._samples(found, chosen, index)
        self.validation.append(self._checked(Account(source, found.tally, scored.counts, scored)))

    def _rows(self, source: Source, share: float) -> tuple[Tokenised, Positions, Positions]:
        found = load_tokenised(source, self.encoder, self._config, self._show_progress)
        check_vocabulary(source, found.tally, self.encoder.vocab_size)
        by_window = source.is_plain_text
        return found, *self._sampler.choose_rows(found.corpus, source.rows, share, by_window)

    def _samples(
        self, found: Tokenised, rows: Positions, index: int, pack: bool = False
    ) -> Samples:
        return self._sampler.samples(found.corpus, rows, found.tally.kind, index, pack=pack)

    def _checked(self, account: Account) -> Account:
        check_usable(account, self._sampler.max_length)
        return account
