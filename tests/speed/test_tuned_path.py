"""What makes a GPU fast, as far as a CPU can check it."""

import functools
import gzip
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from plait.kernels import compiling
from plait.kernels.fp8 import Fp8Matmuls
from plait.kernels.matmul import Matmuls
from plait.kernels.projection import Matrix, Options, project
from plait.optim import offload
from plait.parallel import collectives
from plait.parallel.launch import start_ranks
from plait.train.flops import FlopCounter
from tests.support.runs import curve, plait, read_log, read_weights
from tests.support.steps import (
    OBJECTIVE,
    assert_tensors_match,
    loss_and_gradients,
    make_engine,
    objective_of,
    random_samples,
    relative_difference,
)


@pytest.fixture
def graphs(monkeypatch):
    """Those that torch traces. They run as they are, and a graph break is an error."""
    traced, compile_ = [], torch.compile

    def backend(graph, _):
        traced.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *a, **k: compile_(*a, **k, backend=backend, fullgraph=True)
    )
    monkeypatch.setattr("plait.train.devices.has_compiler", lambda _: True)
    monkeypatch.setattr(compiling, "_compiled", functools.cache(compiling._compiled.__wrapped__))
    torch.compiler.reset()
    return traced


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"recompute_granularity": "selective"}),
        ("qwen2_moe", {"tuner_type": "lora", "recompute_granularity": "full"}),
        ("qwen3_5_text", {"mtp_num_layers": 1}),
        ("deepseek_v3", {}),
    ],
)
def test_compiled_steps_agree_and_serve_every_length(tiny, graphs, variant, settings):
    engine = make_engine(tiny(variant), compile=True, **settings)
    loss, grads = loss_and_gradients(engine, random_samples(0))
    expected = loss_and_gradients(make_engine(tiny(variant), **settings), random_samples(0))
    assert loss == pytest.approx(expected[0], rel=1e-6)
    assert_tensors_match(grads, expected[1])

    assert (count := len(graphs)) >= 6
    for seed, lengths in enumerate([(2,), (48,), (70, 3, 4), (300, 259)]):
        engine.optim_step()
        engine.forward(random_samples(seed, lengths), objective_of(engine))
        engine.forward_backward(random_samples(seed, lengths), objective_of(engine))
    assert len(graphs) == count


def test_warming_up_leaves_no_trace(run, tmp_path, graphs):
    run |= {"hidden_dropout": 0.1, "train_iters": 3}
    assert plait("sft", **run) == 0
    assert plait("sft", **run | {"output_dir": tmp_path / "compiled"}, compile=True) == 0
    assert graphs
    for field in ("loss", "grad_norm"):
        expected = curve(run["output_dir"], field)
        assert curve(tmp_path / "compiled", field) == pytest.approx(expected, rel=1e-5)


def gradients_after(world, model, warms_up):
    engine = make_engine(model, world, pipeline_model_parallel_size=2, mtp_num_layers=1)
    if warms_up:
        engine.warm_up(random_samples(1), objective_of(engine))
    return loss_and_gradients(engine, random_samples(0))[1]


def test_nor_does_it_on_a_sharded_pipeline(tiny):
    results = (start_ranks(gradients_after, 4, tiny("llama"), on)[0] for on in (True, False))
    assert_tensors_match(*results, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_the_real_compiler_agrees(tiny, dtype, tolerance):
    engines = (make_engine(tiny("llama"), compile=on, torch_dtype=dtype) for on in (True, False))
    assert_tensors_match(*(loss_and_gradients(e, random_samples(0))[1] for e in engines), tolerance)


class HostReads(TorchDispatchMode):
    """Operations at which a GPU's host would have to wait for it."""

    WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "unique", "equal")

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        indices = args[1] if operation.__name__.startswith(("index.", "index_put")) else ()
        is_masked = any(index is not None and index.dtype == torch.bool for index in indices)
        if is_masked or operation.__name__.startswith(self.WAITING):
            self.seen.append(operation.__name__)
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("variant", ["llama", "granitemoe", "qwen3_5_text", "deepseek_v3"])
def test_a_step_reads_only_its_gradient_norm(tiny, variant):
    balanced = {"moe_aux_loss_coeff": 0.1} if variant in ("granitemoe", "deepseek_v3") else {}
    engine = make_engine(tiny(variant), mtp_num_layers=1, micro_batch_size=3, **balanced)
    with HostReads() as reads:
        engine.forward_backward(random_samples(0), objective_of(engine))
        engine.optim_step()
    assert reads.seen == ["_local_scalar_dense.default"]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_fp8_products_are_within_their_rounding(hybrid, tokens):
    torch.manual_seed(0)
    sizes = ((tokens, 48), (32, 48), (32,))
    inputs = [
        (torch.randn(size) * scale).requires_grad_()
        for size, scale in zip(sizes, (900, 1e-3, 1), strict=True)
    ]
    grad = torch.randn(tokens, 32) * 1e-7
    results = []
    for base in (Fp8Matmuls(Matmuls(), hybrid), Matmuls()):
        (output,) = project(inputs[0], [Matrix(*inputs[1:])], Options(Matmuls(), base))
        results.append((output, *torch.autograd.grad(output, inputs, grad)))
    errors = [relative_difference(*pair) for pair in zip(*results, strict=True)]
    assert max(errors) < 0.1 and (errors[0] > 0.01 or not tokens)


def test_an_fp8_run_follows_the_plain_one(run, tmp_path):
    assert plait("sft", **run) == 0
    assert plait("sft", **run | {"output_dir": tmp_path / "fp8"}, fp8_format="hybrid") == 0
    assert curve(tmp_path / "fp8") == pytest.approx(curve(run["output_dir"]), rel=0.01)
    assert curve(tmp_path / "fp8") != pytest.approx(curve(run["output_dir"]), rel=1e-5)


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_an_offloaded_optimizer_gives_the_same_bits_and_resumes(
    run, tmp_path, monkeypatch, optimizer
):
    monkeypatch.setattr(offload, "BUCKET_ELEMENTS", 3000)
    run |= {"optimizer": optimizer, "lr_decay_style": "constant"}
    assert plait("sft", **run) == 0
    offloaded = run | {"output_dir": tmp_path / "offloaded", "optimizer_cpu_offload": True}
    assert plait("sft", **offloaded | {"train_iters": 3}) == plait("sft", **offloaded) == 0
    folders = (folder / "checkpoint-6" for folder in (tmp_path / "offloaded", run["output_dir"]))
    assert_tensors_match(*map(read_weights, folders), tolerance=0)


def work_during_collectives(world, model, settings):
    counts, finish = [], collectives._finish

    def counting(request, meanwhile):
        counts.append(len(meanwhile) if meanwhile and request is not None else 0)
        finish(request, meanwhile)

    collectives._finish = counting  # in this rank only
    engine = make_engine(
        model, world, tensor_model_parallel_size=2, tp_comm_overlap=True, **settings
    )
    engine.forward_backward(random_samples(0), OBJECTIVE)
    return [count for count in counts if count]


@pytest.mark.parametrize("settings", [{}, {"sequence_parallel": True}])
def test_weight_gradients_run_while_tp_ranks_communicate(tiny, settings):
    gate_and_up, qkv = 2, 3
    counts = start_ranks(work_during_collectives, 2, tiny("llama"), settings)
    assert counts == [[gate_and_up, qkv] * 4] * 2


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({}, 0.02), ({"tuner_type": "lora", "lora_rank": 1}, 0.06)]
)
def test_useful_operations_are_those_that_torch_counts(tiny, settings, tolerance):
    """With documents of two tokens, since torch counts no CPU attention."""
    engine = make_engine(tiny("llama"), **settings)
    samples = random_samples(0, lengths=(2,) * 9)
    samples += samples[:4]
    in_place = {torch.ops.aten.addmm_: flop_registry[torch.ops.aten.addmm]}
    with FlopCounterMode(display=False) as counted:
        counted.flop_registry |= in_place
        engine.forward_backward(samples, OBJECTIVE)
    useful = FlopCounter(engine.blueprint)(samples, *engine.tokens_left_out())
    assert engine.tokens_left_out()[0] == 8
    assert useful == pytest.approx(counted.get_total_flops(), rel=tolerance)


def test_logs_give_the_rate_and_a_profile_gives_the_parts(run, capsys):
    assert plait("sft", **run, profile=True, peak_tflops=0.5) == 0
    assert all(r["mfu"] == 2 * r["tflops"] > 0 for r in read_log(run["output_dir"]))
    output = capsys.readouterr().out
    assert all(f"  {part} " in output for part in ("matrix products", "attention", "optimizer"))
    (trace,) = (run["output_dir"] / "profile").iterdir()
    assert trace.name == "step-2-rank0.json.gz"
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
