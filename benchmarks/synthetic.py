"""Random models and rows, for benchmarks that download nothing."""

import json
from pathlib import Path

import numpy as np

SHAPES = Path(__file__).with_name("shapes")


def write_model(folder, shape, **changes):
    """A config and a tokenizer. Plait starts such a model from random weights."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    folder.mkdir(parents=True)
    config = json.loads((SHAPES / f"{shape}.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?.abc")}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(folder)
    return config


def random_tokens(rows, length, vocab_size):
    return np.random.default_rng(0).integers(vocab_size, size=(rows, length))


def write_rows(path, tokens):
    path.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in tokens))
    return path


def read_log(output_dir):
    return [json.loads(line) for line in (output_dir / "logging.jsonl").read_text().splitlines()]
