"""Small data sets for each task, and the settings that go with them."""

import random

from tests.support.runs import write_rows

WORDS = ["ant", "bee", "cat", "dog", "eel"]


def _text(generator, word):
    return " ".join([*generator.choices(["a", "the", "one", "my"], k=generator.randrange(6)), word])


def _row(kind, generator):
    word, other, third = generator.sample(WORDS, 3)
    text = _text(generator, word)
    if kind in ("dpo", "ipo", "reward"):
        return {"prompt": text, "chosen": f"Yes, {word}.", "rejected": _text(generator, other)}
    if kind in ("embedding", "pointwise", "listwise"):
        negatives = [_text(generator, other), third][: generator.randrange(3)]
        positives = [word.upper()] + [f"{word}!"] * (kind != "embedding" and len(text) % 2)
        return {"query": text, "positive": positives, "negative": negatives}
    labels = {"single": word, "multi": [word, other][: len(text) % 3], "regression": len(text) / 7}
    return {"text": text, "label": labels[kind]}


def rows_for(kind, count=10, seed=0):
    generator = random.Random(seed)
    return [_row(kind, generator) for _ in range(count)]


SETTINGS = {
    "single": {"task_type": "seq_cls"},
    "multi": {"task_type": "seq_cls"},
    "regression": {"task_type": "seq_cls"},
    "reward": {"task_type": "reward"},
    "embedding": {"task_type": "embedding"},
    "pointwise": {"task_type": "reranker"},
    "listwise": {"task_type": "reranker", "loss_type": "listwise_reranker"},
    "dpo": {"stage": "dpo"},
    "ipo": {"stage": "dpo", "loss_type": "ipo", "beta": 0.5},
}


def settings_for(kind, folder, count=10):
    dataset = write_rows(folder / f"{kind}.jsonl", rows_for(kind, count))
    return SETTINGS[kind] | {"dataset": dataset, "dataset_shuffle": False}
