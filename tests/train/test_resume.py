"""A resumed run equals an unbroken one."""

import shutil

import filelock
import pytest
import torch

from tests.support.runs import chat_rows, curve, plait, read_log, read_weights, write_rows

FIELDS = ("loss", "grad_norm", "learning_rate", "tokens", "epoch", "eval_loss")
LAYOUTS = {
    "alone": {},
    "dp3": {"nproc_per_node": 3, "data_parallel_sharding_strategy": "optim_grads_params"},
    "tp4": {"nproc_per_node": 4, "tensor_model_parallel_size": 4, "sequence_parallel": True},
    "pp2-cp2": {"nproc_per_node": 4, "pipeline_model_parallel_size": 2, "context_parallel_size": 2},
}


@pytest.mark.parametrize(
    "flags",
    [
        {"hidden_dropout": 0.1, "attention_dropout": 0.1, "recompute_granularity": "full"},
        {"tuner_type": "lora", "lora_dropout": 0.1, "packing": True, "max_length": 128},
        {"optimizer": "sgd", "torch_dtype": "bfloat16", "nproc_per_node": 2},
        {"torch_dtype": "float16", "initial_loss_scale": 2**20, "loss_scale_window": 2},
    ],
)
def test_the_same_command_continues_bit_for_bit(run, val_file, flags):
    # Step 5 is inside the second epoch, and between two log lines.
    run |= flags | {"train_iters": 9, "save_steps": 5, "logging_steps": 2, "val_dataset": val_file}
    folder = run["output_dir"]
    assert plait("sft", **run) == 0
    unbroken = {field: curve(folder, field) for field in ("step", *FIELDS)}
    weights = {name: w.clone() for name, w in read_weights(folder / "checkpoint-9").items()}

    # As a kill during the last save would leave it.
    (folder / "checkpoint-9").rename(folder / ".checkpoint-9.partial")
    with (folder / "logging.jsonl").open("a") as log:
        log.write('{"step": 10, "lo')
    assert plait("sft", **run) == 0
    assert {field: curve(folder, field) for field in unbroken} == unbroken
    torch.testing.assert_close(read_weights(folder / "checkpoint-9"), weights, rtol=0, atol=0)
    assert not list(folder.glob(".*.partial"))


@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_each_layout_continues_from_the_one_before(run, val_file, tmp_path, tuner):
    run |= {"tuner_type": tuner, "val_dataset": val_file, "save_steps": 2, "lr_decay_iters": 10}
    assert plait("sft", **run | {"train_iters": 10}) == 0
    for turn, layout in enumerate([*LAYOUTS.values(), {}], 1):
        relay = {"output_dir": tmp_path / "relay", "train_iters": 2 * turn}
        assert plait("sft", **run | layout | relay) == 0
    for field in FIELDS:
        expected = curve(run["output_dir"], field)
        assert curve(tmp_path / "relay", field) == pytest.approx(expected, rel=1e-5)


def test_continuing_from_elsewhere_with_moved_files(run, tmp_path, capsys):
    assert plait("sft", **run, save_steps=3) == 0
    moved = {
        "model": shutil.copytree(run["model"], tmp_path / "model"),
        "dataset": shutil.copy(run["dataset"], tmp_path / "renamed.jsonl"),
        "resume_from_checkpoint": run["output_dir"] / "checkpoint-3",
        "output_dir": tmp_path / "elsewhere",
    }
    assert plait("sft", **run | moved) == 0
    assert [line["step"] for line in read_log(tmp_path / "elsewhere")] == [4, 5, 6]
    assert curve(tmp_path / "elsewhere") == curve(run["output_dir"])[3:]
    assert plait("sft", **run | moved) == 0
    assert "already complete" in capsys.readouterr().out


def test_another_run_is_refused_by_name(run, tiny, tmp_path, capsys):
    assert plait("sft", **run) == 0
    before = {path: path.read_bytes() for path in run["output_dir"].glob("*.json*")}
    other_rows = write_rows(tmp_path / "other.jsonl", chat_rows(22, seed=9))
    for change, message in [
        ({"lr": 0.5, "seed": 1}, "--lr was 0.001, and is now 0.5\n  --seed was 42, and is now 1"),
        ({"global_batch_size": 2}, "--global_batch_size was 6, and is now 2"),
        ({"train_iters": 12}, "--train_iters or --num_train_epochs has changed"),
        ({"dataset": other_rows}, "--dataset holds other rows"),
        (
            {"model": run["output_dir"] / "checkpoint-6"},
            "--model or --adapters holds other weights",
        ),
    ]:
        assert plait("sft", **run | change) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_another_trainers_checkpoints_are_left_alone(run, capsys):
    (run["output_dir"] / "checkpoint-6").mkdir(parents=True)
    assert plait("sft", **run) == 2
    assert "could overwrite it" in capsys.readouterr().err


def test_two_runs_cannot_share_a_folder(run, capsys):
    run["output_dir"].mkdir()
    with filelock.FileLock(run["output_dir"] / ".lock"):
        assert plait("sft", **run) == 2
    assert "Another run is writing" in capsys.readouterr().err
