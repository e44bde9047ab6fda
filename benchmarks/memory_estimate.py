"""The memory that `plait plan` estimates, beside the peak that the same run then logs.

python benchmarks/memory_estimate.py [--only N ...]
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


def measure(folder, model, length, flags):
    shape, changes = MODELS[model]
    config = write_model(folder / "model", shape, **changes)
    rows = write_rows(folder / "rows.jsonl", random_tokens(8, length, config["vocab_size"]))
    flags = f"--max_length {length} --global_batch_size 2 --train_iters 1 {flags}".split()
    flags += ["--model", folder / "model", "--dataset", rows, "--output_dir", folder / "run"]

    line = [sys.executable, "-m", "plait", "sft", *flags, "--no_save_optim", "true"]
    summary = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
    estimate = float(re.search(r"needs about ([\d.]+)", summary)[1])
    return estimate, read_log(folder / "run")[-1]["peak_memory_gib"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", type=int, nargs="+", default=range(len(RUNS)))
    print(f"{'':<3}{'model':<9}{'length':>6}{'estimate':>10}{'peak GiB':>10}{'error':>7}  flags")
    for number in parser.parse_args().only:
        model, length, flags = RUNS[number]
        with tempfile.TemporaryDirectory() as folder:
            estimate, peak = measure(Path(folder), model, length, flags)
        figures = f"{length:>6}{estimate:>10.2f}{peak:>10.2f}{estimate / peak - 1:>+7.0%}"
        print(f"{number:<3}{model:<9}{figures}  {flags}", flush=True)


if __name__ == "__main__":
    main()
