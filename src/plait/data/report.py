"""Tells the user what became of each data set, and refuses one that cannot be trained on."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

from rich.text import Text

from plait.batch import Example
from plait.data.corpus import Tally
from plait.data.packing import lengths_of
from plait.data.samples import KEPT, NOTHING_TO_LEARN, SHORTENED, SPLIT, TOO_LONG, Samples
from plait.data.sources import Source
from plait.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

OPEN, CLOSE = "⟦", "⟧"
_REPEATED = re.compile(r"(<[^<>\s]+>)\1{3,}")
_VISIBLE = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {
    9: "\\t",
    10: "\\n",
}


@dataclass
class Account:
    source: Source
    tally: Tally
    counts: Counter[str]
    samples: Samples | None  # of a stream, only its first buffer
    streamed: bool = False
    held_out: bool = False  # split from a training set, whose account tells what reading found


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def check_vocabulary(source: Source, tally: Tally, vocab_size: int) -> None:
    if tally.largest_id >= vocab_size:
        remedy = (
            "Tokenise it with this model's tokenizer"
            if source.is_indexed
            else ("Give the --tokenizer that belongs to the model")
        )
        raise UserError(
            f"{source.spec}: token id {tally.largest_id} is outside the model's vocabulary of "
            f"{vocab_size:,}. {remedy}."
        )


def check_usable(account: Account, max_length: int) -> None:
    if account.samples:
        return
    causes = list(_losses(account, max_length)) or ["it has no rows"]
    hints = account.tally.first_errors[:1]
    if account.counts[TOO_LONG]:
        longest = (
            0
            if account.samples is None
            else account.samples.corpus.longest_parts(account.samples.rows).max()
        )
        size = f" (the longest row has {longest:,} tokens)" if longest else ""
        hints.append(f"Raise --max_length{size}, or set --truncation_strategy.")
    elif account.counts[NOTHING_TO_LEARN]:
        hints.append("A row needs an answer or text, with a weight above 0, within --max_length.")
    part = " in its held-out rows" if account.held_out else ""
    raise UserError(
        "\n".join([f"{account.source.spec}: nothing is left{part}: {', '.join(causes)}.", *hints])
    )


def _losses(account: Account, max_length: int) -> Iterator[str]:
    if count := account.counts[TOO_LONG]:
        yield f"{count:,} dropped as longer than {max_length:,} tokens"
    if count := account.counts[NOTHING_TO_LEARN]:
        yield f"{count:,} dropped with nothing to learn"
    if account.tally.bad_rows and not account.held_out:
        yield f"{account.tally.bad_rows:,} skipped as bad"


def describe(account: Account, label: str, max_length: int, packed: bool) -> Iterator[Text]:
    """One line of counts, and one for each warning."""
    tally, counts, samples = account.tally, account.counts, account.samples
    origin = "held out" if account.held_out else ", ".join(tally.formats)
    if tally.media and not account.held_out:
        origin += f"; {tally.media:,} images or videos"
    if len(account.source.files) > 1 and not account.held_out:
        origin += f"; {len(account.source.files):,} files"
    facts = [f"{plural(counts[KEPT], 'row')} kept", *_losses(account, max_length)]
    if counts[SHORTENED]:
        facts.append(f"{counts[SHORTENED]:,} cut to {max_length:,} tokens")
    if counts[SPLIT]:
        facts.append(f"{counts[SPLIT]:,} split into windows")
    if account.streamed:
        facts[0] = f"streamed; so far {facts[0]}"
    elif samples:
        tokens = int(lengths_of(samples.pieces).sum())
        size = plural(tokens, "token")
        if packed:
            size += (
                f" in {plural(len(samples), 'pack')}, {tokens / len(samples) / max_length:.1%} full"
            )
        elif counts[SPLIT]:
            size += f" in {plural(len(samples), 'example')}"
        facts.append(size)
    yield Text.assemble(
        (f"{label} ", "bold"), f"{account.source.name} ({origin}): {', '.join(facts)}"
    )
    if account.held_out:
        return
    if unused := [column for column, used in tally.columns.items() if column and not used]:
        yield Text(f"  unused columns: {_some(unused)}", "dim")
    if skipped := [path.name for path in account.source.skipped]:
        yield warning(f"left out files of unknown kinds: {_some(skipped)}")
    for note, count in tally.notes.items():
        yield warning(f"in {plural(count, 'row')}, {note}.")
    for error in tally.first_errors:
        yield warning(f"skipped {_visible(error)}")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
    return _visible(", ".join(names[:8])) + more


def warning(message: str) -> Text:
    return Text(f"  warning: {message}", "yellow")


def show_example(
    example: Example, tokenizer: PreTrainedTokenizerBase, limit: int | None = None
) -> Text:
    """The example's text, with what is learnt in brackets. `limit` shortens each run of text."""
    tokens, weights = example.tokens.tolist(), [0.0, *example.weights[:-1].tolist()]
    if example.weights[-1]:
        tokens.append(int(example.targets[-1]))
        weights.append(float(example.weights[-1]))
    runs, position = [], 0
    for weight, run in groupby(weights):
        stop = position + len(list(run))
        words = tokenizer.decode(tokens[position:stop], clean_up_tokenization_spaces=False)
        runs.append((_REPEATED.sub(_counted, str(words)) if example.media else str(words), weight))
        position = stop

    text = Text()
    for words, weight in runs[:4] if limit else runs:
        if limit and len(words) > limit:
            words = f"{words[: limit // 2]} … {words[-limit // 2 :]}"
        if weight:
            scale = "" if weight == 1 else f"×{weight:g}"
            text.append(f"{OPEN}{_visible(words)}{CLOSE}{scale}", "green")
        else:
            text.append(_visible(words), "dim")
    return text.append(" …") if limit and len(runs) > 5 else text


def _counted(run: re.Match[str]) -> str:
    return f"{run[1]}×{len(run[0]) // len(run[1])}"


def _visible(text: str) -> str:
    """Control characters are spelt out, so that data cannot steer the terminal."""
    return text.translate(_VISIBLE).encode(errors="backslashreplace").decode()
