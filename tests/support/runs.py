"""Runs of the command line, and what they leave behind."""

import json
import random
import subprocess
import sys

from safetensors.torch import load_file

from plait.cli import main


def chat_rows(count, seed=0):
    """Sums, with answers of very different lengths."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        a, b = generator.randrange(100), generator.randrange(100)
        answer = f"{a + b}." + " That is the sum." * generator.choice([0, 0, 1, 4])
        turns = [("user", f"{a}+{b}?"), ("assistant", answer)]
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_flags(settings):
    flags = []
    for name, value in settings.items():
        values = value if isinstance(value, list) else [value]
        flags += [f"--{name}", *(str(v).lower() if isinstance(v, bool) else str(v) for v in values)]
    return flags


def plait(command, **settings):
    """In this process. Returns the exit code."""
    return main([command, *as_flags(settings)])


def command_line(command, **settings):
    return [sys.executable, "-m", "plait", command, *as_flags(settings)]


def in_subprocess(command, **settings):
    return subprocess.run(command_line(command, **settings), capture_output=True, text=True)


def read_log(output_dir, field="loss"):
    lines = (output_dir / "logging.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if field in record]


def curve(output_dir, field="loss"):
    return [record[field] for record in read_log(output_dir, field)]


def read_weights(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor for path in files for name, tensor in load_file(path).items()}
