"""Runs that are killed at random moments end as an unbroken one does."""

import itertools
import os
import random
import signal
import sys
import threading
from collections import Counter

import pytest
import torch

from plait import Config
from plait.errors import PlaitError
from plait.parallel.launch import start_ranks
from plait.train.run import train
from tests.checkpoint.helpers import assert_same_run, checkpoints_in, last_weights, log_of
from tests.support.runs import plait

LAYOUTS = [
    (1, {}),
    (2, {"tensor_model_parallel_size": 2, "sequence_parallel": True}),
    (2, {"pipeline_model_parallel_size": 2}),
    (2, {"context_parallel_size": 2}),
    (3, {"data_parallel_sharding_strategy": "optim_grads_params"}),
    (4, {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}),
]
FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "shutil.rmtree")


def train_until_killed(world, config, victim, event, delay):
    """The victim dies `delay` after its so-manieth use of a file, whatever the machine's speed."""
    uses = itertools.count()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def count(name, arguments):
        if name in FILE_EVENTS and config.output_dir in str(arguments[0]) and next(uses) == event:
            threading.Timer(delay, die).start() if delay else die()

    if world.rank == victim:
        sys.addaudithook(count)
    return train(world, config)


def finish_despite_kills(settings, layouts, kills, generator):
    """Returns what the kills left behind. The run may end before all have happened."""
    folder, left = settings["output_dir"], Counter()
    while True:
        size, layout = generator.choice(layouts)
        config = Config(**settings | layout, async_save=generator.random() < 0.5)
        victim = generator.choice([0, generator.randrange(size)]) if left.total() < kills else None
        event = generator.randrange(20 if victim else 130)  # start-up and a few saves
        delay = generator.choice([0, generator.uniform(0, 0.1)])
        try:
            start_ranks(train_until_killed, size, config, victim, event, delay)
        except PlaitError as error:
            assert f"Rank {victim} was killed by SIGKILL" in str(error)
            left["a draft" if any(folder.glob(".checkpoint-*")) else "no draft"] += 1
        else:
            return left


@pytest.fixture
def settings(run, val_file):
    run |= {"train_iters": 12, "logging_steps": 2, "save_steps": 1, "save_total_limit": 2}
    return run | {"val_dataset": val_file, "eval_steps": 3, "max_shard_size": "200KB"}


@pytest.mark.parametrize(
    ("kills", "seed"), [(4, 4), *(pytest.param(10, n, marks=pytest.mark.slow) for n in range(5))]
)
def test_kills_on_changing_layouts(settings, tmp_path, capfd, kills, seed):
    # With its usual epsilon, Adam turns a layout's rounding of a gradient near 0 into a real step.
    settings |= {"adam_eps": 1e-5}
    unbroken = settings["output_dir"]
    assert plait("sft", **settings) == 0
    generator, left = random.Random(seed), Counter()
    for attempt in itertools.count():
        folder = tmp_path / f"killed-{attempt}"
        remaining = kills - left.total()
        left += finish_despite_kills(
            settings | {"output_dir": folder}, LAYOUTS, remaining, generator
        )
        assert log_of(folder) == [pytest.approx(line, rel=1e-5) for line in log_of(unbroken)]
        torch.testing.assert_close(last_weights(folder), last_weights(unbroken))
        assert checkpoints_in(folder) == checkpoints_in(unbroken)
        if left.total() == kills:
            break
    assert left["a draft"], "no kill fell within a save"
    assert "damaged" not in capfd.readouterr().err
    print(f"{attempt + 1} runs; kills that left {dict(left)}")


def test_kills_on_one_layout_change_no_bit(settings, tmp_path):
    settings |= {"hidden_dropout": 0.1, "attention_dropout": 0.1, "train_iters": 6}
    settings |= {"tuner_type": "lora", "lora_dropout": 0.1, "merge_lora": True}
    assert plait("sft", **settings, nproc_per_node=2) == 0
    folder = tmp_path / "killed"
    assert finish_despite_kills(settings | {"output_dir": folder}, [(2, {})], 3, random.Random(0))
    assert_same_run(folder, settings["output_dir"])
    assert checkpoints_in(folder) == checkpoints_in(settings["output_dir"])
