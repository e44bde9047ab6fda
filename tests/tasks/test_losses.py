"""Each task's loss and gradients: against transformers, TRL or a formula, then on layouts."""

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from plait.parallel.launch import start_ranks
from plait.train.metrics import means_of
from tests.support.models import TEMPLATE, load_reference
from tests.support.runs import plait
from tests.support.steps import ALONE, assert_tensors_match, make_engine
from tests.tasks.rows import SETTINGS, rows_for, settings_for


def first_step(world, model, settings):
    engine = make_engine(model, world, **settings)
    samples = next(engine.setup.data.train_batches()).samples
    metrics = means_of(engine.forward_backward(samples, engine.setup.objective()))
    return metrics, dict(engine.gradients()), dict(engine.weights())


def classifier(tiny, tmp_path, settings):
    """An export after one step, so that Plait and transformers start from the same head."""
    flags = {"model": tiny("llama"), "output_dir": tmp_path / "start", "train_iters": 1}
    assert plait("sft", **settings, **flags) == 0
    folder = tmp_path / "start" / "checkpoint-1"
    return folder, AutoModelForSequenceClassification.from_pretrained(folder).eval()


def check(folder, settings, model, loss, **metrics):
    loss.backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    actual, gradients, _ = first_step(ALONE, folder, settings)
    metrics["loss"] = loss.item()
    assert {name: actual[name] for name in metrics} == pytest.approx(metrics, rel=1e-5)
    assert_tensors_match(gradients, expected)


@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
def test_classification(tiny, tmp_path, kind):
    settings, rows = settings_for(kind, tmp_path), rows_for(kind)
    folder, model = classifier(tiny, tmp_path, settings)
    index = model.config.label2id
    labels = {
        "single": lambda label: index[label],
        "multi": lambda label: [float(name in label) for name in index],
        "regression": float,
    }[kind]
    labels = torch.tensor([labels(row["label"]) for row in rows])
    batch = AutoTokenizer.from_pretrained(folder)([row["text"] for row in rows], padding=True)
    output = model(**batch.convert_to_tensors("pt"), labels=labels)

    if kind == "regression":
        metrics = {"mse": output.loss.item()}
    else:
        chosen = output.logits.argmax(1) if kind == "single" else (output.logits > 0).float()
        is_right = (chosen == labels).view(len(rows), -1).all(1)
        f1 = f1_score(labels, chosen, average="macro", zero_division=float("nan"))
        metrics = {"accuracy": is_right.float().mean().item(), "macro_f1": f1}
    check(folder, settings, model, output.loss, **metrics)


def trl_loss(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    return trainer.compute_loss(trainer.model, batch)


def as_conversations(rows):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    turns = [{key: [{"role": roles[key], "content": row[key]}] for key in row} for row in rows]
    return Dataset.from_list(turns)


def trl_options(tmp_path):
    return {
        "output_dir": str(tmp_path),
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
    }


def test_reward(tiny, tmp_path):
    settings = settings_for("reward", tmp_path)
    folder, model = classifier(tiny, tmp_path, settings)
    rows, tokenizer = as_conversations(rows_for("reward")), AutoTokenizer.from_pretrained(folder)
    config = RewardConfig(**trl_options(tmp_path))
    trainer = RewardTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    check(folder, settings, model, trl_loss(trainer))


@pytest.mark.parametrize("kind", ["dpo", "ipo"])
def test_dpo(tiny, tmp_path, kind):
    # TRL also learns what follows the end token, so this template has nothing there.
    (tmp_path / "tight.jinja").write_text(TEMPLATE.replace("<|end|>\n", "<|end|>"))
    settings = settings_for(kind, tmp_path) | {"chat_template": tmp_path / "tight.jinja"}
    settings["ref_model"] = tiny("llama-tied")
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.chat_template = (tmp_path / "tight.jinja").read_text()
    model, loss_type = load_reference(tiny("llama")), settings.get("loss_type", "sigmoid")
    trainer = DPOTrainer(
        model,
        load_reference(tiny("llama-tied")),
        DPOConfig(**trl_options(tmp_path), loss_type=loss_type, beta=settings.get("beta", 0.1)),
        train_dataset=as_conversations(rows_for(kind)),
        processing_class=tokenizer,
    )
    loss, logged = trl_loss(trainer), trainer._metrics["eval"]
    metrics = {"accuracy": "rewards/accuracies", "reward_margin": "rewards/margins"}
    check(tiny("llama"), settings, model, loss, **{k: logged[v][0] for k, v in metrics.items()})


@pytest.mark.parametrize("saved", [[], ["norm"]])
def test_with_lora_the_reference_is_the_base_model(tiny, tmp_path, saved):
    settings = settings_for("dpo", tmp_path) | {"tuner_type": "lora", "modules_to_save": saved}
    assert (make_engine(tiny("llama"), **settings).reference is None) == (not saved)
    metrics, gradients, _ = first_step(ALONE, tiny("llama"), settings)
    expected = first_step(ALONE, tiny("llama"), settings | {"ref_model": tiny("llama")})
    assert metrics["reward_margin"] != 0
    assert metrics == pytest.approx(expected[0], rel=1e-6)
    assert_tensors_match(gradients, expected[1])


def test_infonce(tiny, tmp_path):
    model, tokenizer = load_reference(tiny("llama")), AutoTokenizer.from_pretrained(tiny("llama"))

    def embed(texts):
        states = [model.model(**tokenizer(t, return_tensors="pt"))[0][0, -1] for t in texts]
        return F.normalize(torch.stack(states))

    rows = rows_for("embedding")
    documents = [text for side in ("positive", "negative") for row in rows for text in row[side]]
    logits = embed(row["query"] for row in rows) @ embed(documents).T / 0.3
    settings = settings_for("embedding", tmp_path) | {"infonce_temperature": 0.3}
    loss = F.cross_entropy(logits, torch.arange(len(rows)))
    check(tiny("llama"), settings | {"micro_batch_size": 3}, model, loss)


@pytest.mark.parametrize("kind", ["pointwise", "listwise"])
def test_reranking(tiny, tmp_path, kind):
    settings = settings_for(kind, tmp_path)
    folder, model = classifier(tiny, tmp_path, settings)
    tokenizer, losses = AutoTokenizer.from_pretrained(folder), []
    for row in rows_for(kind):
        good, bad = (
            [model(**tokenizer(row["query"], d, return_tensors="pt")).logits[0] for d in row[side]]
            for side in ("positive", "negative")
        )
        if kind == "pointwise":
            wanted = torch.tensor([1.0] * len(good) + [0.0] * len(bad))
            losses.append(F.binary_cross_entropy_with_logits(torch.cat(good + bad), wanted))
        else:
            losses.append(
                sum(-torch.cat([one, *bad]).log_softmax(0)[0] for one in good) / len(good)
            )
    check(folder, settings, model, sum(losses) / len(losses))


PP2_CP2 = {"pipeline_model_parallel_size": 2, "context_parallel_size": 2, "micro_batch_size": 2}
TP2_DP2 = {"tensor_model_parallel_size": 2, "packing": True, "max_length": 96}
SHARDED = {"sequence_parallel": True, "data_parallel_sharding_strategy": "optim_grads_params"}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *((kind, PP2_CP2) for kind in SETTINGS),
        ("single", TP2_DP2 | SHARDED | {"tuner_type": "lora"}),
        ("embedding", TP2_DP2),
        ("listwise", {"global_batch_size": 2}),  # fewer rows than ranks
        ("dpo", TP2_DP2 | SHARDED | {"tuner_type": "lora"}),
    ],
)
def test_layout_matches_one_process(tiny, tmp_path, kind, layout):
    settings = settings_for(kind, tmp_path) | layout
    if settings.get("stage") == "dpo" and "tuner_type" not in layout:
        settings["ref_model"] = tiny("llama")
    alone = {k: v for k, v in settings.items() if "parallel" not in k and "micro" not in k}
    expected = first_step(ALONE, tiny("llama-tied"), alone)
    metrics, gradients, _ = start_ranks(first_step, 4, tiny("llama-tied"), settings)[0]
    assert metrics == pytest.approx(expected[0], rel=1e-5, abs=1e-6)
    assert_tensors_match(gradients, expected[1])
