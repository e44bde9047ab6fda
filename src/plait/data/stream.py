"""Reads and tokenises while training.

A data set is taken one buffer of rows at a time. Each buffer is shuffled and packed on its own, so
a position is just a buffer's number and a place in it, and a cursor holds no rows. It holds the
checksums of the first buffer and of that one, which cover images and a hub's rows too.
"""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from plait.batch import Sample
from plait.config import Config
from plait.data.corpus import Corpus, Tally
from plait.data.encode import Encoder, in_chunks
from plait.data.records import Record
from plait.data.report import Account, check_usable, check_vocabulary
from plait.data.samples import Sampler, Samples, permutation
from plait.data.schedule import Batch, Cursor
from plait.data.sources import Source
from plait.errors import UserError

# Passes over the data set, buffers in the pass, samples in the buffer.
_Position = tuple[int, int, int]


class Stream:
    """One data set. Its account covers the rows of the first pass that this process has read."""

    def __init__(
        self, source: Source, index: int, encoder: Encoder, sampler: Sampler, config: Config
    ) -> None:
        self.source, self._index = source, index
        self._encoder, self._sampler, self._config = encoder, sampler, config
        self._kind = encoder.kind_of(source.records())
        self._counted: set[int] = set()
        self.account = Account(source, Tally(self._kind), Counter(), None, streamed=True)
        # A bad start is found before weights load.
        filled = (buffer for buffer in self._buffers(0, 0) if buffer[1])
        _, self.account.samples, self.first_checksum = next(filled, (0, None, 0))
        check_usable(self.account, sampler.max_length)

    def one_pass(self, start: _Position) -> Iterator[tuple[_Position, int, Sample]]:
        """Each sample from `start` to the end of its pass, after its position and its buffer's
        checksum.
        """
        turn, first_buffer, skip = start
        for number, samples, checksum in self._buffers(turn, first_buffer):
            order = self._shuffled(len(samples), turn, number, 1).tolist()
            for place in range(skip if number == first_buffer else 0, len(samples)):
                yield (turn, number, place), checksum, samples[order[place]]

    def require_same(self, saved: int | None, found: int) -> None:
        if saved not in (None, found):
            raise UserError(
                f"{self.source.spec}: its rows or their images have changed since the checkpoint "
                "was saved. Restore them, or start a new run with the checkpoint as --model."
            )

    def _buffers(self, turn: int, first: int) -> Iterator[tuple[int, Samples, int]]:
        chunks = in_chunks(self._records(turn), self._config.shuffle_buffer_size)
        for number, records in islice(enumerate(chunks), first, None):
            corpus, tally = self._encoder.encode(records, self._kind)
            check_vocabulary(self.source, tally, self._encoder.vocab_size)
            corpus = _closed(corpus)
            rows = corpus.documents()[self._shuffled(len(corpus.ends), turn, number, 0)]
            samples = self._sampler.samples(
                corpus, rows, self._kind, self._index, pack=self._config.packing
            )
            if turn == 0 and number not in self._counted:
                self._counted.add(number)
                self.account.tally.add(tally)
                self.account.counts += samples.counts
            yield number, samples, _checksum(corpus)

    def _records(self, turn: int) -> Iterator[Record]:
        source = self.source
        if source.rows is None:
            order = self._shuffled(len(source.files), turn)
            yield from replace(source, files=tuple(source.files[n] for n in order)).records()
            return
        wanted = source.rows
        while wanted:  # #N takes the first N rows, going round again if there are fewer
            before = wanted
            for record in islice(source.records(), wanted):
                wanted -= 1
                yield record
            if wanted == before:
                return

    def _shuffled(self, size: int, turn: int, *key: int) -> np.ndarray:
        config = self._config
        if not (config.dataset_shuffle or config.train_dataloader_shuffle):
            return np.arange(size)
        turn = turn if config.train_dataloader_shuffle else 0
        return permutation(size, config.seed, self._index, turn, *key)


def _checksum(corpus: Corpus) -> int:
    media = corpus.media.checksums.tobytes() if corpus.media else b""
    return zlib.crc32(corpus.tokens.astype("<i8").tobytes() + media)


def _closed(corpus: Corpus) -> Corpus:
    """A text file that outlasts the buffer is cut there."""
    if len(corpus.tokens) == (corpus.ends[-1] if len(corpus.ends) else 0):
        return corpus
    return replace(corpus, ends=np.append(corpus.ends, len(corpus.tokens)))


class _Feed:
    """A stream that is read one sample ahead, so that its end is known when it is reached."""

    def __init__(
        self, stream: Stream, state: Sequence[int], checksums: Sequence[int | None]
    ) -> None:
        self._stream = stream
        turn, buffer, place, self.taken, self.finished = state
        stream.require_same(checksums[0], stream.first_checksum)
        self._open((turn, buffer, place), checksums[1])
        if checksums[1] is not None:
            self._read_first()

    def _open(self, position: _Position, checksum: int | None = None) -> None:
        self._position, self._samples = position, self._stream.one_pass(position)
        self._checksum = checksum
        self._next: Sample | None = None

    def _read_ahead(self) -> bool:
        if found := next(self._samples, None):
            self._position, self._checksum, self._next = found
        return found is not None

    def _read_first(self) -> None:
        saved = self._checksum
        if not self._read_ahead():
            raise UserError(
                f"{self._stream.source.spec} changed during the run, and has ended early."
            )
        assert self._checksum is not None
        self._stream.require_same(saved, self._checksum)

    def take(self) -> Sample:
        if self._next is None:
            self._read_first()
        sample = self._next
        assert sample is not None
        self.taken += 1
        if not self._read_ahead():
            self.finished = 1
            self._open((self._position[0] + 1, 0, 0))
        return sample

    def state(self) -> list[int]:
        return [*self._position, self.taken, self.finished]

    def checksums(self) -> list[int | None]:
        return [self._stream.first_checksum, self._checksum]


class StreamSchedule:
    def __init__(self, streams: Sequence[Stream], config: Config) -> None:
        self._streams, self._config = streams, config
        self.total_steps = config.train_iters
        sizes = [stream.source.size for stream in streams]
        # Without weights, larger sets are drawn from more often, so that all end about together.
        self._shares = config.interleave_prob or (sizes if all(sizes) else [1] * len(sizes))

    def batches(self, cursor: Cursor | None) -> Iterator[Batch]:
        config = self._config
        cursor = cursor or {"step": 0, "epoch": 0, "streams": [[0] * 5] * len(self._streams)}
        checksums = cursor.get("checksums", [[None, None]] * len(self._streams))
        feeds = [
            _Feed(*each) for each in zip(self._streams, cursor["streams"], checksums, strict=True)
        ]
        step, epoch = cursor["step"], cursor["epoch"]
        while not self._is_over(step, epoch):
            step += 1
            samples: list[Sample] = []
            while len(samples) < config.global_batch_size:
                samples.append(self._choose(feeds).take())
                if all(feed.finished for feed in feeds):
                    epoch += 1
                    for feed in feeds:
                        feed.taken = feed.finished = 0
                    break
            cursor = {
                "step": step,
                "epoch": epoch,
                "streams": [feed.state() for feed in feeds],
                "checksums": [feed.checksums() for feed in feeds],
            }
            yield Batch(samples, cursor, float(epoch), self._is_over(step, epoch))

    def _is_over(self, steps: int, epochs: int) -> bool:
        if self.total_steps:
            return steps >= self.total_steps
        return epochs >= (self._config.num_train_epochs or 1)

    def _choose(self, feeds: list[_Feed]) -> _Feed:
        """The one that is furthest behind its share. With weights, a finished one goes round."""
        config = self._config
        open_ = [n for n, feed in enumerate(feeds) if config.interleave_prob or not feed.finished]
        if not (
            config.interleave_prob or config.dataset_shuffle or config.train_dataloader_shuffle
        ):
            return feeds[open_[0]]
        return feeds[min(open_, key=lambda n: (feeds[n].taken + 0.5) / self._shares[n])]
