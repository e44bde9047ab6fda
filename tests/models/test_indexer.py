"""The loss of DeepSeek-V3.2's indexer, against a reference built on transformers' attention."""

import pytest
import torch
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from plait.kernels import sparse_attention
from tests.support.models import load_reference
from tests.support.steps import (
    assert_tensors_match,
    make_engine,
    metrics_and_gradients,
    random_samples,
    reference_step,
)

SAMPLES = random_samples(0)


def index_scores(attention, x, cos, sin):
    indexer, rotated = attention.indexer, attention.qk_rope_head_dim

    def rotate(vectors):
        front = vectors[..., :rotated]
        front = front * cos[0, :, None] + deepseek.rotate_half(front) * sin[0, :, None]
        return torch.cat([front, vectors[..., rotated:]], -1)

    latent = attention.q_a_layernorm(attention.q_a_proj(x)).detach()
    q = rotate(indexer.wq_b(latent).view(len(x), indexer.n_heads, -1))
    k = rotate(indexer.k_norm(indexer.wk(x))[:, None])[:, 0]
    by_head = (q @ k.T / indexer.head_dim**0.5).relu()
    return (indexer.weights_proj(x)[..., None] / indexer.n_heads**0.5 * by_head).sum(1)


def reference_divergence(model, monkeypatch, selected_only):
    """Summed over layers and tokens."""
    inputs, divergences = {}, []
    eager = deepseek.eager_attention_forward

    def attend(attention, q, k, v, mask, scaling, **options):
        visible = mask[0, 0] == 0 if selected_only else torch.ones_like(mask[0, 0]).tril().bool()
        logits = (q @ k.mT)[0].detach() * scaling
        target = logits.masked_fill(~visible, -torch.inf).softmax(-1).mean(0)
        x, rotation = inputs["hidden_states"][0].detach(), inputs["position_embeddings"]
        predicted = index_scores(attention, x, *rotation).masked_fill(~visible, -1e30).softmax(-1)
        divergences.append((target[visible] * (target[visible] / predicted[visible]).log()).sum())
        return eager(attention, q, k, v, mask, scaling=scaling, **options)

    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, __, k: inputs.update(k), with_kwargs=True
        )
    with monkeypatch.context() as patch:
        patch.setattr(deepseek, "eager_attention_forward", attend)
        for (example,) in SAMPLES:
            model(torch.tensor(example.tokens)[None])
    return sum(divergences)


@pytest.mark.parametrize(("selected_only", "query_block"), [(False, 256), (True, 256), (False, 16)])
def test_the_loss_trains_the_indexer_and_nothing_else(
    tiny, monkeypatch, selected_only, query_block
):
    model = load_reference(tiny("deepseek_v32"))
    tokens = sum(len(example) for (example,) in SAMPLES)
    loss = 0.4 * reference_divergence(model, monkeypatch, selected_only) / tokens
    loss.backward()
    expected = reference_step(model, SAMPLES)[2]

    monkeypatch.setattr(sparse_attention, "_QUERY_BLOCK", query_block)
    flags = {"dsa_indexer_loss_coeff": 0.4, "dsa_indexer_use_sparse_loss": selected_only}
    metrics, gradients = metrics_and_gradients(make_engine(tiny("deepseek_v32"), **flags), SAMPLES)
    assert metrics["indexer_loss"] == pytest.approx(loss.item() / 4, rel=1e-5)
    assert_tensors_match(gradients, expected)
