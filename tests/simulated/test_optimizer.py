"""The optimizer's step on a simulated GPU."""

import pytest
import torch

from plait.optim import offload
from simulator import build_engine, prices, simulated_gpu

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def traced_step(gpu, engine):
    """The trace, and the memory that the step takes beyond what is held before it."""
    for shard in engine.store.trained:
        shard.parameter.grad = torch.zeros_like(shard.parameter, dtype=torch.float32)
    gpu.memory.reset_peak()
    held = gpu.memory.live
    with gpu.tracing() as trace:
        engine.optimizer.step(2.0)
    return trace, gpu.memory.peak - held


def matmul_dtypes(trace):
    return {dtype for op in trace.ops if op.kind == "matmuls" for _, dtype in op.inputs}


@pytest.mark.parametrize("strategy", ["optim_grads_params", "no_shard"])
def test_muon_on_eight_gpus_is_quick_and_lean_and_never_waits(shape, strategy):
    model = shape("qwen3", **QWEN3_8B, num_hidden_layers=4, layer_types=None)
    with simulated_gpu(gpus=8, rank=1) as gpu:
        settings = {"optimizer": "muon", "data_parallel_sharding_strategy": strategy}
        trace, memory = traced_step(gpu, build_engine(gpu, model, **settings))
    assert trace.seconds < 0.3 * 4 / 36  # of the model's 36 layers
    assert memory <= 2**29 + 2**20
    assert not trace.syncs
    assert matmul_dtypes(trace) == {torch.bfloat16}
    assert {collective.dtype for collective in trace.collectives} == {torch.bfloat16}
    assert len(trace.collectives) < 4 * 7  # the number of matrices


@pytest.mark.parametrize(
    ("settings", "capability", "dtype"),
    [
        ({"torch_dtype": "float16"}, (9, 0), torch.bfloat16),
        ({"kernels": "plain"}, (9, 0), torch.float32),
        ({"torch_dtype": "float32"}, (9, 0), torch.float32),
        ({}, (7, 0), torch.float32),
    ],
)
def test_muons_dtype_follows_the_flags_and_the_gpu(shape, settings, capability, dtype):
    with simulated_gpu(capability=capability) as gpu:
        engine = build_engine(gpu, shape("qwen3"), optimizer="muon", **settings)
        assert matmul_dtypes(traced_step(gpu, engine)[0]) == {dtype}


def test_muon_does_matrices_of_one_shape_as_a_batch(shape):
    def matmuls(layers):
        model = shape("qwen3", num_hidden_layers=layers)
        with simulated_gpu() as gpu:
            engine = build_engine(gpu, model, optimizer="muon", tuner_type="lora")
            return sum(op.kind == "matmuls" for op in traced_step(gpu, engine)[0].ops)

    assert matmuls(3) == matmuls(1) > 0


def test_the_ranks_of_a_stage_make_muons_collectives_in_one_order(shape):
    model, orders = shape("qwen2_moe"), []
    layout = {
        "tensor_model_parallel_size": 2,
        "expert_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "num_distributed_optimizer_instances": 2,
    }
    for rank in (0, 1, 7):
        with simulated_gpu(gpus=16, rank=rank) as gpu:
            engine = build_engine(gpu, model, optimizer="dist_muon", **layout)
            trace, _ = traced_step(gpu, engine)
        assert not trace.syncs
        orders.append([(call.name, len(call.ranks)) for call in trace.collectives])
    assert orders[0] == orders[1] == orders[2] != []


@pytest.mark.parametrize(("optimizer", "moments"), [("adam", 2), ("sgd", 1)])
def test_offloaded_state_goes_both_ways_at_once(shape, monkeypatch, optimizer, moments):
    monkeypatch.setattr(offload, "BUCKET_ELEMENTS", 1 << 20)
    model = shape("qwen3", hidden_size=512, vocab_size=32768)
    with simulated_gpu() as gpu:
        engine = build_engine(gpu, model, optimizer=optimizer, optimizer_cpu_offload=True)
        trace, memory = traced_step(gpu, engine)
        with gpu.tracing() as reading:
            state = [tensor for _, _, tensor in engine.optimizer.moments()]
        assert all(tensor.is_pinned() for tensor in state)
    one_way = sum(tensor.nbytes for tensor in state) / prices.PCIE
    assert one_way < trace.seconds < 1.7 * one_way
    assert memory <= 3 * 4 * moments * offload.BUCKET_ELEMENTS  # far less than the embedding's
    assert not trace.syncs
    assert len(reading.syncs) == 1  # The host waits only once it wants the state.
