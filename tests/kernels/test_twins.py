"""Each fast kernel against its plain twin, in outputs and gradients."""

import functools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen

from plait.kernels import attention, cross_entropy, grouped, matmul, pointwise, projection

seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def assert_twins(fast, plain, *inputs, tolerance=1e-5):
    results = []
    for function in (fast, plain):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        results.append([output, *torch.autograd.grad(output, leaves, direction.to(output))])
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


def randn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def attention_case(lengths, kv_heads=2, head_dim=8, device="cpu"):
    tokens = sum(lengths)
    tensors = randn((tokens, 4, head_dim), *[(tokens, kv_heads, head_dim)] * 2)
    return attention.Documents(tuple(lengths), torch.device(device)), tensors


@seeded
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=5),
    st.sampled_from([1, 2, 4]),
    st.none() | st.integers(1, 12),
)
def test_attention(lengths, kv_heads, window):
    documents, tensors = attention_case(lengths, kv_heads)
    assert_twins(
        lambda *qkv: attention.attention(*qkv, documents, 0.3, window),
        lambda *qkv: attention.plain_attention(*qkv, documents, 0.3, window),
        *tensors,
    )


def test_window_over_several_query_blocks():
    documents, tensors = attention_case([1100])
    assert_twins(
        lambda *qkv: attention.attention(*qkv, documents, 0.3, 50),
        lambda *qkv: attention.plain_attention(*qkv, documents, 0.3, 50),
        *tensors,
    )


@pytest.mark.parametrize("window", [None, 4])
def test_last_queries_alone_give_the_same_output(window):
    _, (q, k, v) = attention_case([12])
    expected = attention.document_attention(q, k, v, 0.3, window)[-3:]
    torch.testing.assert_close(attention.document_attention(q[-3:], k, v, 0.3, window), expected)


@pytest.mark.parametrize("window", [None, 4])
def test_arguments_of_the_cuda_kernel(monkeypatch, window):
    """torch's own wrapper accepts them, and they mean what its documentation says."""
    documents, tensors = attention_case([5, 9, 1])
    on_meta = [tensor.to("meta", torch.bfloat16) for tensor in tensors]
    meta_documents = attention.Documents(documents.lengths, torch.device("meta"))
    assert attention.varlen_attention(*on_meta, meta_documents, 0.3, window).shape == (15, 4, 8)

    def as_documented(q, k, v, offsets, _, longest, __, *, scale, window_size, enable_gqa=False):
        lengths = tuple(offsets.diff().tolist())
        assert (offsets.dtype, longest, window_size[1]) == (torch.int32, max(lengths), 0)
        earlier_keys = window_size[0]
        seen = None if earlier_keys == -1 else earlier_keys + 1
        described = attention.Documents(lengths, q.device)
        return attention.plain_attention(q, k, v, described, scale, seen)

    monkeypatch.setattr(varlen, "varlen_attn", as_documented)
    torch.testing.assert_close(
        attention.varlen_attention(*tensors, documents, 0.3, window),
        attention.plain_attention(*tensors, documents, 0.3, window),
    )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("window", [None, 40])
def test_cuda_attention(window):
    documents, tensors = attention_case([130, 1, 77], head_dim=64, device="cuda")
    assert_twins(
        lambda *qkv: attention.attention(*(x.half() for x in qkv), documents, 0.1, window).float(),
        lambda *qkv: attention.plain_attention(*qkv, documents, 0.1, window),
        *(tensor.cuda() for tensor in tensors),
        tolerance=1e-2,
    )


@seeded
@given(st.integers(0, 30), st.integers(1, 12), st.integers(2, 40))
def test_cross_entropy(tokens, chunk_tokens, vocabulary):
    hidden, head, weights = randn((tokens, 8), (vocabulary, 8), (tokens,))
    targets = torch.arange(tokens) * 7 % vocabulary

    def fast(hidden, head):
        return cross_entropy.cross_entropy(hidden, head, targets, weights, None, chunk_tokens)

    def plain(hidden, head):
        return cross_entropy.plain_cross_entropy(hidden, head, targets, weights)

    assert_twins(lambda *x: fast(*x)[0], lambda *x: plain(*x)[0], hidden, head)
    assert_twins(
        lambda *x: cross_entropy.log_probs(*x, targets, None, chunk_tokens),
        lambda hidden, head: (hidden @ head.T).log_softmax(1)[torch.arange(tokens), targets],
        hidden,
        head,
    )
    torch.testing.assert_close(fast(hidden, head)[1:], plain(hidden, head)[1:])


@seeded
@given(
    st.sampled_from([0, 1, 37]),
    st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), min_size=1, max_size=3),
    st.sampled_from([False, torch.backends.mkldnn.is_available()]),
)
def test_projections_with_any_biases_and_adapters(tokens, layers, onednn):
    shapes = {}
    for place, (outputs, has_bias, has_adapter) in enumerate(layers):
        shapes[place, "weight"] = (outputs, 6)
        shapes |= {(place, "bias"): (outputs,)} if has_bias else {}
        shapes |= {(place, "a"): (2, 6), (place, "b"): (outputs, 2)} if has_adapter else {}

    def run(function, inputs, *tensors):
        fields = [{} for _ in layers]
        for (place, name), tensor in zip(shapes, tensors, strict=True):
            fields[place][name] = tensor
        return torch.cat(function(inputs, [projection.Matrix(**f) for f in fields], 0.7), dim=1)

    with mock.patch.object(matmul, "_suits_onednn", lambda *_: onednn and tokens > 0):
        assert_twins(
            functools.partial(run, projection.project),
            functools.partial(run, projection.plain_project),
            *randn((tokens, 6), *shapes.values()),
        )


@pytest.mark.parametrize("tokens", [0, 5])
def test_product_with_a_tall_matrix(tokens):
    rows, matrix = randn((tokens, 4), (9000, 4))
    torch.testing.assert_close(matmul.product(rows, matrix), rows @ matrix.t())


@seeded
@given(st.lists(st.integers(0, 6), min_size=1, max_size=5))
def test_grouped_linear(counts):
    groups = grouped.Groups(torch.tensor(counts))
    tensors = randn((sum(counts), 16), (len(counts), 8, 16))
    # The CUDA path's call, which torch can also run on a CPU, is never made without rows.
    for fast in [grouped.grouped_linear, *[grouped.torch_grouped_linear] * any(counts)]:
        assert_twins(
            functools.partial(fast, groups=groups),
            functools.partial(grouped.plain_grouped_linear, groups=groups),
            *tensors,
        )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_grouped_linear_with_idle_experts():
    groups = grouped.Groups(torch.tensor([0, 37, 0, 3], device="cuda"))
    assert_twins(
        functools.partial(grouped.grouped_linear, groups=groups),
        functools.partial(grouped.plain_grouped_linear, groups=groups),
        *(tensor.cuda().bfloat16() for tensor in randn((40, 64), (4, 32, 64))),
        tolerance=2e-2,
    )


@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_weight_gradients_add_up_in_place(monkeypatch, onednn):
    monkeypatch.setattr(matmul, "_suits_onednn", lambda *_: onednn)
    inputs, weight = randn((5, 8), (3, 8))
    weight.requires_grad_()
    for _ in range(3):
        projection.project(inputs, [projection.Matrix(weight)])[0].sum().backward()
    torch.testing.assert_close(weight.grad, 3 * inputs.sum(0).expand(3, 8))


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
            ],
        ),
    ],
)
def test_bfloat16_products_add_to_an_fp32_gradient(device):
    grad, inputs = (x.to(device).sign().bfloat16() for x in randn((40, 16), (40, 24)))
    total = torch.full((16, 24), 1000.25, device=device)  # which bfloat16 would round
    assert matmul.add_weight_gradient(total, grad, inputs) is total
    assert torch.equal(total, 1000.25 + grad.float().t() @ inputs.float())


def test_a_gpus_widening_product_has_the_right_shape_and_dtype(monkeypatch):
    monkeypatch.setattr(matmul, "_widens_in_products", lambda device: True)
    monkeypatch.delattr(matmul, "weight_gradient")  # the way round it
    with torch.device("meta"):
        grad, inputs = torch.empty(40, 16).bfloat16(), torch.empty(40, 24).bfloat16()
        total = torch.empty(16, 24)
    assert matmul.add_weight_gradient(total, grad, inputs) is total
    assert (total.shape, total.dtype) == ((16, 24), torch.float32)


def test_postponed_weight_gradients_add_up():
    inputs, weight = randn((5, 8), (3, 8))
    weight.requires_grad_()
    postponed = []
    for _ in range(2):
        projection.project(inputs, [projection.Matrix(weight)], postponed=postponed)[
            0
        ].sum().backward()
    assert weight.grad is None
    for work in postponed:
        work()
    torch.testing.assert_close(weight.grad, 2 * inputs.sum(0).expand(3, 8))


@pytest.mark.parametrize("shape", [(9, 16), (9, 3, 16)])
def test_rms_norm(shape):
    assert_twins(
        lambda x, weight: pointwise.rms_norm(x, weight, 1e-5),
        lambda x, weight: pointwise.plain_rms_norm(x, weight, 1e-5),
        *randn(shape, (16,)),
    )


@pytest.mark.parametrize("pairs", [8, 3])
def test_rotate(pairs):
    x, angles = randn((9, 3, 16), (9, 1, pairs))
    rotation = 1.2 * angles.cos(), 1.2 * angles.sin()
    assert_twins(
        lambda x: pointwise.rotate(x, *rotation), lambda x: pointwise.plain_rotate(x, *rotation), x
    )


def test_swiglu():
    assert_twins(pointwise.swiglu, pointwise.plain_swiglu, *randn((9, 16), (9, 16)))
