"""The README's example runs, the example recipes load, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import write_jsonl

from batchloom import Recipe

ROOT = Path(__file__).parent.parent


def test_the_readmes_example_trains(tmp_path, monkeypatch, shared_data):
    snippets = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL))
    write_jsonl(
        tmp_path / "data" / "books-1.jsonl", [{"text": f"Chapter {n}. The loom stood still."} for n in range(50)]
    )
    messages = [{"role": "user", "content": "What is a weft?"}, {"role": "assistant", "content": "The crosswise yarn."}]
    write_jsonl(tmp_path / "data" / "help.jsonl", [{"messages": messages}])
    (tmp_path / "recipe.yaml").write_text(snippets["yaml"])
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(snippets["python"], names)
    assert names["state"]["index"] == 2


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_example_recipes_are_valid_and_survive_a_round_trip(path):
    recipe = Recipe.load(path)
    assert Recipe.load(recipe.to_dict(), base=recipe.base).sources == recipe.sources
