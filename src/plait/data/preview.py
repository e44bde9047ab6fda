"""What `plait data` shows and writes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from plait.data.indexed import write_indexed
from plait.data.prepare import Data
from plait.data.report import CLOSE, OPEN, plural, show_example, warning
from plait.data.samples import Samples
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BAR = 30


def preview(data: Data, tokenizer: PreTrainedTokenizerBase, examples: int) -> Iterator[Text]:
    yield from data.counts()
    if data.training and data.total_steps:
        yield Text.assemble(("Run ", "bold"), plural(data.total_steps, "step"))
    for label, accounts in (("", data.training), ("validation set ", data.validation)):
        for account in accounts:
            samples, name = account.samples, f"{label}{account.source.name}"
            assert samples is not None
            yield Text(f"\nLengths in {name}{' so far' if account.streamed else ''}", "bold")
            yield from _histogram(samples, data.max_length)
            for number, piece in enumerate(samples.pieces[:examples].tolist(), 1):
                documents = samples.examples(piece)
                learnt = sum(np.count_nonzero(example.weights) for example in documents)
                size = plural(sum(map(len, documents)), "token")
                size += f", {learnt:,} {OPEN}learnt{CLOSE}" if learnt else ""
                size += f", label {value!r}" if (value := documents[0].label) is not None else ""
                yield Text(f"\nExample {number}: {size}", "bold")
                yield from (show_example(example, tokenizer) for example in documents)


def _histogram(samples: Samples, max_length: int) -> Iterator[Text]:
    """Rows by length, and how many would be too long at each value of --max_length."""
    lengths = samples.corpus.longest_parts(samples.rows)
    median, high = np.percentile(lengths, [50, 99], method="higher")
    yield Text(
        f"  least {lengths.min():,}, median {median:,}, 99th percentile {high:,}, "
        f"most {lengths.max():,}"
    )
    yield Text(f"  {'tokens':>13} {'':{_BAR}} {'rows':>9} {'longer':>9}", "dim")
    edges = np.union1d(2 ** np.arange(48), [max_length])
    counts = np.bincount(np.searchsorted(edges, lengths))
    for edge, count, longer in zip(edges, counts, len(lengths) - counts.cumsum(), strict=False):
        if count or longer < len(lengths) or edge == max_length:
            bar = "█" * int(np.ceil(_BAR * count / counts.max()))
            marker = " ← max_length" if edge == max_length else ""
            yield Text(f"  {f'≤ {edge:,}':>13} {bar:{_BAR}} {count:>9,} {longer:>9,}{marker}")


def export_indexed(data: Data, prefix: Path, vocab_size: int) -> Iterator[Text]:
    """Write the training rows whole, in file order. The format has no lengths or packs to apply."""
    sets = [account.samples for account in data.training if account.samples]
    if any(samples.corpus.media for samples in sets):
        raise UserError("--output_prefix writes tokens only, and the data has images.")
    documents = (
        samples.corpus.tokens[start:stop]
        for samples in sets
        for start, stop, _ in samples.rows[samples.rows[:, 0].argsort()]
        if start < stop
    )
    count = write_indexed(prefix, documents, vocab_size)
    yield Text(f"\nWrote {plural(count, 'document')} to {prefix}.bin and {prefix}.idx.")
    if not all(samples.corpus.learns_everything() for samples in sets):
        yield warning("these files hold no loss mask, so training on them learns every token.")
