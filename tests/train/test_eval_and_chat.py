import io
import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from tests.support.models import load_reference
from tests.support.runs import chat_rows, curve, plait, write_rows


@torch.no_grad()
def transformers_loss(folder, rows):
    """The mean over each answer and its end token, and their number."""
    model, tokenizer = load_reference(folder), AutoTokenizer.from_pretrained(folder)
    losses = []
    for row in rows:
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"])[:-1]
        targets = len(row["messages"][-1]["content"]) + 1  # a token a byte
        logits = model(ids[None]).logits[0]
        losses.append(F.cross_entropy(logits[-targets - 1 : -1], ids[-targets:], reduction="none"))
    return torch.cat(losses).mean().item(), len(torch.cat(losses))


def evaluate(capfd, **flags):
    assert plait("eval", **flags) == 0
    return json.loads(capfd.readouterr().out.splitlines()[-1])


@pytest.mark.parametrize(
    "flags",
    [
        {"global_batch_size": 1},
        {"global_batch_size": 3, "micro_batch_size": 2},
        {"global_batch_size": 8},
        {"packing": True, "max_length": 128},
    ],
)
def test_every_row_is_scored_once(tiny, val_file, capfd, flags):
    loss, targets = transformers_loss(tiny("gpt2"), chat_rows(7, seed=1))
    metrics = evaluate(capfd, model=tiny("gpt2"), val_dataset=val_file, **flags)
    assert metrics == {"eval_loss": pytest.approx(loss, rel=1e-6), "eval_targets": targets}


def test_transformers_gives_the_logged_loss_from_a_checkpoint(run, val_file):
    assert plait("sft", **run, val_dataset=val_file) == 0
    loss, _ = transformers_loss(run["output_dir"] / "checkpoint-6", chat_rows(7, seed=1))
    assert curve(run["output_dir"], "eval_loss") == [pytest.approx(loss, rel=1e-6)]


def test_each_data_set_has_its_own_loss(run, tmp_path):
    rows = {"first": chat_rows(3, seed=2), "second": chat_rows(5, seed=3)}
    files = [write_rows(tmp_path / f"{name}.jsonl", rows[name]) for name in rows]
    run |= {"dataset": files, "val_dataset": files, "global_batch_size": 8, "lr": 0}
    assert plait("sft", **run | {"train_iters": 1}, nproc_per_node=2) == 0
    for name in rows:
        expected = [pytest.approx(transformers_loss(run["model"], rows[name])[0], rel=1e-6)]
        assert curve(run["output_dir"], f"loss_{name}") == expected
        assert curve(run["output_dir"], f"eval_loss_{name}") == expected


@pytest.mark.parametrize("variant", ["llama", "mistral", "granitemoe", "gpt2", "deepseek_v32"])
def test_chat_says_what_transformers_generates(tiny, capsys, variant):
    tokenizer = AutoTokenizer.from_pretrained(tiny(variant))
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = load_reference(tiny(variant)).generate(**prompt, max_new_tokens=12)[0]
    expected = tokenizer.decode(tokens[prompt["input_ids"].shape[1] :]).removesuffix("<|end|>")
    capsys.readouterr()
    assert plait("chat", model=tiny(variant), prompt="Hello", max_new_tokens=12) == 0
    assert capsys.readouterr().out == expected + "\n"


def test_chat_with_a_text_model_ignores_no_image_or_flag(tiny, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("/image cat.png\nWhat is it?"))
    assert plait("chat", model=tiny("llama"), max_pixels=1024) == 2
    said = capsys.readouterr().err
    assert "--max_pixels has no effect" in said and "reads text only, and cannot be shown" in said


def test_chat_has_nothing_to_continue_from_an_empty_prompt(tiny, capsys):
    assert plait("chat", model=tiny("llama"), stage="pt", prompt="") == 2
    assert "The prompt is empty" in capsys.readouterr().err


def test_chat_remembers_until_it_is_cleared(tiny, capsys, monkeypatch):
    def said(*lines, **flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        assert plait("chat", model=tiny("llama"), max_new_tokens=8, **flags) == 0
        return capsys.readouterr().out

    once = said("Hi")
    assert said("Hi", "/clear", "Hi", "/exit", "Hi") == once * 2
    assert said("Hi", "Hi") != once * 2
    assert (
        said("Hi", temperature=1) == said("Hi", temperature=1) != said("Hi", temperature=1, seed=1)
    )
    assert said("Hi", temperature=1, top_p=1e-6) == once
