"""The memory that `plait plan` estimates, beside the peak that the same run then logs.

    python benchmarks/memory_estimate.py [--only N ...] [--rows ROWS.jsonl] [--pairs PAIRS.json]

The models are random, and so are their rows. With conversations or pairs, public models run too.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from synthetic import random_tokens, read_log, write_model, write_rows

SMALL = {"num_hidden_layers": 16, "hidden_size": 256, "vocab_size": 8000}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "dense": ("llama-1b", SMALL | {"intermediate_size": 1024}),
    "wide": ("llama-1b", {"num_hidden_layers": 2, "vocab_size": 16000}),
    "experts": ("granite-moe-1b", SMALL | {"intermediate_size": 64}),
}
TWO = "--nproc_per_node 2"
RUNS = [
    ("dense", 512, ""),
    ("dense", 2048, ""),
    ("dense", 2048, "--tuner_type lora"),
    ("dense", 2048, "--recompute_granularity selective"),
    ("dense", 2048, "--recompute_granularity full"),
    ("dense", 2048, f"{TWO} --tensor_model_parallel_size 2 --sequence_parallel true"),
    ("dense", 2048, f"{TWO} --context_parallel_size 2"),
    ("dense", 1024, f"{TWO} --pipeline_model_parallel_size 2"),
    ("wide", 64, "--micro_batch_size 1"),
    ("wide", 256, "--tuner_type lora"),
    ("wide", 64, f"{TWO} --micro_batch_size 1 --global_batch_size 4"),
    ("wide", 64, f"{TWO} --data_parallel_sharding_strategy optim_grads_params"),
    ("experts", 1024, ""),
    ("experts", 1024, f"{TWO} --expert_model_parallel_size 2"),
]
PUBLIC = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
ON_ROWS = [
    ("SmolLM2", 1024, ""),
    ("SmolLM2", 1024, "--tuner_type lora"),
    ("SmolLM2", 1024, f"{TWO} --layout auto"),
    ("GPT-2", 1024, ""),
]
ON_PAIRS = [("SmolLM2", 512, "--tuner_type lora --stage dpo")]


def measure(folder, model, length, flags, rows):
    if rows is None:
        shape, changes = MODELS[model]
        config = write_model(model := folder / "model", shape, **changes)
        rows = write_rows(folder / "rows.jsonl", random_tokens(8, length, config["vocab_size"]))
        flags = f"--global_batch_size 2 --train_iters 1 {flags}"
    else:
        model, rows, flags = PUBLIC[model], f"{rows}#16", f"--global_batch_size 8 {flags}"
    flags, _, stage = flags.partition("--stage ")
    line = [sys.executable, "-m", "plait", stage or "sft", *flags.split(), "--model", model]
    line += ["--dataset", rows, "--max_length", str(length), "--output_dir", folder / "run"]
    line += ["--no_save_optim", "true"]
    summary = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    estimate = float(re.search(r"needs about ([\d.]+)", summary)[1])
    return estimate, read_log(folder / "run")[-1]["peak_memory_gib"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", type=int, nargs="+")
    parser.add_argument("--rows", type=Path)
    parser.add_argument("--pairs", type=Path)
    options = parser.parse_args()
    runs = [(*run, None) for run in RUNS]
    for public, rows in ((ON_ROWS, options.rows), (ON_PAIRS, options.pairs)):
        runs += [(*run, rows) for run in public if rows]
    print(f"{'':<3}{'model':<9}{'length':>6}{'estimate':>10}{'peak GiB':>10}{'error':>7}  flags")
    for number in options.only or range(len(runs)):
        model, length, flags, rows = runs[number]
        with tempfile.TemporaryDirectory() as folder:
            estimate, peak = measure(Path(folder), model, length, flags, rows)
        figures = f"{length:>6}{estimate:>10.2f}{peak:>10.2f}{estimate / peak - 1:>+7.0%}"
        print(f"{number:<3}{model:<9}{figures}  {flags}", flush=True)


if __name__ == "__main__":
    main()
