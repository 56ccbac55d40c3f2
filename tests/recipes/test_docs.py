"""The recipe pages' commands and examples."""

import re
import shutil

import pytest

from recipes.config import Config
from tests.recipes.conftest import read_examples
from tests.recipes.runs import ROOT, run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(block):
    return re.findall(r"-m recipes\.(\w+) (.*)", block.replace("\\\n", " "))


@pytest.mark.parametrize(
    "block", blocks("recipes.md", "sh") + blocks("multi-node.md", "sh"), ids=lambda _: "block"
)
@pytest.mark.usefixtures("offline")
def test_commands(tmp_path, data, block):
    shutil.copy(data, tmp_path / "train.jsonl")
    assert commands(block)
    for recipe, arguments in commands(block):
        if "model=tiny" not in arguments:  # it needs the hub or many ranks, so it is only planned
            arguments += " model=llama3_1_8b nproc=16 dry_run=true"
        elif "nproc=" in arguments:  # starting ranks is slow, and has tests of its own
            arguments += " dry_run=true"
        done = run(None, arguments, recipe)
        assert done.error is None and "bytes per parameter" in done.output


def test_the_forms_shown_are_one_example(tmp_path):
    (tmp_path / "forms.jsonl").write_text(blocks("data.md", "json")[0])
    first, *others = (example.messages for example in read_examples("forms.jsonl"))
    assert len(first) == 2 and others == [first] * 4


def test_every_key_is_described():
    page = (ROOT / "docs" / "recipes.md").read_text()
    assert [key for key in Config.model_fields if f"`{key}`" not in page] == []
