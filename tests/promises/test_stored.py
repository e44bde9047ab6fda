"""What a release wrote must open in every later one. Never write these files again.

`format-1` holds a tiny random model, its model-written rows, and for full training and LoRA the
checkpoint after step 2 of 4, written on TP2. `losses.json` has the unbroken runs' steps 3 and 4.
"""

import json
import shutil
from pathlib import Path

import pytest

from plait.cli import main
from tests.support.runs import curve, plait, read_weights

STORED = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_a_checkpoint_continues_with_its_own_settings(tmp_path, monkeypatch, tuner):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    settings = f"{tuner}/checkpoint-2/args.json"
    assert (
        main(["sft", settings, "--nproc_per_node", "1", "--tensor_model_parallel_size", "1"]) == 0
    )
    expected = json.loads(Path("losses.json").read_text())[tuner]
    assert curve(Path(tuner)) == pytest.approx(expected, rel=1e-5)


def test_a_checkpoint_exports_whole(tmp_path):
    checkpoint = STORED / "full" / "checkpoint-2"
    assert (
        plait("export", model=checkpoint, output_dir=tmp_path / "out", torch_dtype="float32") == 0
    )
    exported, stored = read_weights(tmp_path / "out"), read_weights(checkpoint)
    assert exported.keys() == stored.keys()
    assert all(exported[name].equal(stored[name]) for name in stored)
