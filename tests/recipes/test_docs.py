"""The recipe pages' commands and examples."""

import re
import shutil

import pytest

from recipes.config import Config, LoraConfig, ModelConfig
from tests.recipes.conftest import read_examples
from tests.recipes.runs import ROOT, run


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(block):
    return re.findall(r"(?:-m recipes\.|precisionwrap )(\w+_finetune) (.*)", block.replace("\\\n", " "))


@pytest.mark.slow
@pytest.mark.parametrize(
    "block", blocks("recipes.md", "sh") + blocks("multi-node.md", "sh"), ids=lambda _: "block"
)
@pytest.mark.usefixtures("offline")
def test_commands(tmp_path, data, block):
    shutil.copy(data, tmp_path / "train.jsonl")
    assert commands(block)
    for recipe, arguments in commands(block):
        if not re.search(
            r"model=tiny|model.name=\S+/base", arguments
        ):  # it needs the hub or many ranks, so it is only planned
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
    keys = Config.model_fields.keys() - {"lora"}
    keys |= {f"model.{key}" for key in ModelConfig.model_fields}
    keys |= {f"lora.{key}" for key in LoraConfig.model_fields}
    first_cells = re.findall(r"(?m)^\|([^|]*)\|", page)
    assert keys - set(re.findall(r"`([\w.]+)`", " ".join(first_cells))) == set()
