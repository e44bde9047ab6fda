"""One process against transformers."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.models import VARIANTS, load_reference
from tests.support.steps import (
    assert_tensors_match,
    example_of,
    logits_of,
    loss_and_gradients,
    make_engine,
    random_samples,
    reference_step,
    relative_difference,
)


def check_against_transformers(model, samples, tolerance):
    expected_logits, expected_loss, expected = reference_step(load_reference(model), samples)
    engine = make_engine(model)
    loss, gradients = loss_and_gradients(engine, samples)
    assert relative_difference(logits_of(engine, samples), expected_logits) < tolerance
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_tensors_match(gradients, expected, tolerance)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_loss_and_gradients_match(tiny, variant):
    check_against_transformers(tiny(variant), random_samples(0), 1e-5)


@pytest.mark.hub
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [
        "A plait is three strands that cross in turn, so that none of them carries the load alone.",
        f"Two and two make four.{tokenizer.eos_token}",
        "The baker opened early, and by noon the shelves were bare. " * 5,
    ]
    documents = [tokenizer(text)["input_ids"] for text in texts]
    samples = [(example_of(tokens, np.ones(len(tokens))),) for tokens in documents]
    check_against_transformers(model, samples, 1e-4)


@pytest.mark.parametrize("variant", ["llama", "mistral", "rope-dynamic", "gpt2"])
def test_no_document_sees_another(tiny, variant):
    engine = make_engine(tiny(variant))
    first, other_first, second = random_samples(1, lengths=(11, 40, 13))
    logits = logits_of(engine, [first, second])[11:]
    assert relative_difference(logits_of(engine, [other_first, second])[40:], logits) < 1e-6
