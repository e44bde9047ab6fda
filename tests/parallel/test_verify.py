import pytest

from plait.cli import verify as command
from plait.config import VerifyConfig
from plait.parallel import gradients
from plait.parallel.launch import start_ranks
from plait.train.verification import verify
from tests.support.models import build_config
from tests.support.runs import in_subprocess, plait

TP2 = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
PP2 = {"pipeline_model_parallel_size": 2}


def test_a_good_layout_passes(run):
    result = in_subprocess("verify", **run | TP2 | PP2, hidden_dropout=0.1)
    assert result.returncode == 0
    assert "TP2 × PP2 with sequence parallelism against one process, 3 steps" in result.stdout
    assert "PASS" in result.stdout
    assert not run["output_dir"].exists()


def test_a_tiny_copy_stands_in_for_a_large_model(run, tmp_path):
    """The config alone describes 8 billion parameters."""
    large = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 10}
    build_config("llama", **large, num_attention_heads=64).save_pretrained(tmp_path / "large")
    run |= {"model": tmp_path / "large", "tokenizer": run["model"], "verify_steps": 1}
    assert plait("verify", **run | PP2, tensor_model_parallel_size=4, tiny=True) == 0


def verify_without(world, reduction, config):
    setattr(gradients, reduction, lambda *_: None)  # in this rank's process only
    return verify(world, config)


def run_without(world, reduction, config):
    setattr(gradients, reduction, lambda *_: None)
    return command._verify(world, config)


@pytest.mark.parametrize(
    ("reduction", "layout", "tensor"),
    [
        ("sum_tensor_parallel_copies", TP2, "model.norm.weight"),
        ("sum_tied_copies", PP2, "model.embed_tokens.weight"),
    ],
)
def test_a_missing_reduction_fails(run, monkeypatch, reduction, layout, tensor):
    comparison = start_ranks(verify_without, 2, reduction, VerifyConfig(**run | layout))[0]
    assert comparison.gradients[tensor] > 0.1

    def sabotaged(_, ranks, config):
        return start_ranks(run_without, ranks, reduction, config)[0]

    monkeypatch.setattr(command, "run_on_ranks", sabotaged)
    assert plait("verify", **run | layout) == 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "layout",
    [
        {"tensor_model_parallel_size": 3},
        pytest.param(PP2, marks=pytest.mark.slow),
        pytest.param({"context_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_the_real_smollm2(run, layout):
    run |= {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "global_batch_size": 3}
    assert plait("verify", **run | layout, verify_steps=1) == 0
