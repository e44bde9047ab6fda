"""Peak memory with ten times the steps, ten times the rows, and longer rows.

python benchmarks/memory_growth.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from memory_estimate import MODELS
from synthetic import random_tokens, read_log, write_model, write_rows

# Steps, rows, and the range of their lengths.
RUNS = [
    (8, 2_000, (32, 512)),
    (80, 2_000, (32, 512)),
    (8, 20_000, (32, 512)),
    *((1, 1, (length, length)) for length in (1024, 2048, 4096, 8192)),
]


def measure(folder, steps, count, lengths):
    shape, changes = MODELS["dense"]
    config = write_model(folder / "model", shape, **changes)
    tokens = random_tokens(count, lengths[1], config["vocab_size"])
    cuts = np.random.default_rng(0).integers(*lengths, size=count, endpoint=True)
    rows = (row[:cut] for row, cut in zip(tokens, cuts, strict=True))
    line = [sys.executable, "-m", "plait", "sft", "--model", folder / "model"]
    line += ["--dataset", write_rows(folder / "rows.jsonl", rows), "--output_dir", folder / "run"]
    line += f"--train_iters {steps} --global_batch_size 4 --max_length {lengths[1]}".split()
    subprocess.run([*line, "--no_save_optim", "true"], stdout=subprocess.DEVNULL, check=True)
    return read_log(folder / "run")[-1]["peak_memory_gib"]


def main():
    print(f"{'steps':>6}{'rows':>8}{'longest':>9}{'peak GiB':>10}")
    for steps, count, lengths in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            peak = measure(Path(folder), steps, count, lengths)
        print(f"{steps:>6}{count:>8}{lengths[1]:>9}{peak:>10.2f}", flush=True)


if __name__ == "__main__":
    main()
