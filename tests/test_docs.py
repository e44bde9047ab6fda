"""The manual's commands and programs, and the shipped examples."""

import re
import shlex
from pathlib import Path

import pytest

from plait.cli import main
from plait.config import Config
from plait.config.flags import parse
from plait.models import families
from tests.support.runs import write_rows
from tests.tasks.rows import rows_for

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    # Brackets mark what is optional.
    lines = [re.sub(r"[][]", "", line) for line in lines if line.startswith("plait ")]
    return [shlex.split(line, comments=True)[1:] for line in lines]


def test_the_readme_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for command in commands("README.md"):
        assert main([str(tiny("llama")) if "SmolLM2" in word else word for word in command]) == 0
    assert Path("output/merged/model.safetensors").exists()


@pytest.mark.parametrize("command", commands("docs/tasks.md"), ids=" ".join)
def test_the_tasks_commands_run(tiny, train_file, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in ("train.csv", "test.csv"):
        Path(name).write_text("text,label\none,odd\ntwo,even\n")
    write_rows(Path("pairs.jsonl"), rows_for("dpo"))
    write_rows(Path("rows.jsonl"), rows_for("embedding"))
    Path("more.txt").write_text("<step>\n")
    names = {"MODEL": str(tiny("llama")), "FILE": str(train_file)}
    assert main([names.get(word, word) for word in command]) == 0


@pytest.mark.parametrize("program", blocks("docs/python.md", "python"), ids=range(5))
def test_the_python_pages_programs_run(tiny, train_file, tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "FAMILIES", dict(families.FAMILIES))
    exec(program.replace("MODEL", str(tiny("llama"))).replace("FILE", str(train_file)), {})
    assert list(tmp_path.glob("output/*/*.safetensors")) or "my_model" in families.FAMILIES


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name
)
def test_example_configs_parse(path):
    config, notices = parse(Config, [str(path)], command="sft")
    assert (notices, list(config.notices())) == ([], [])
    assert all((ROOT / name).exists() for name in config.dataset)


def test_the_vision_pages_smoke_run_learns_to_see(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for command in commands("docs/vision.md")[:2]:
        assert main(command) == 0
    assert capsys.readouterr().out.endswith("\nBlue.\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
