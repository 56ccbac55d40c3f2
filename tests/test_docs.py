"""The manual's Python snippets run, on two ranks, and its links lead somewhere."""

import contextlib
import dataclasses
import re
from pathlib import Path

import pytest
import torch

import precisionwrap as pw
from precisionwrap import cli
from precisionwrap.policy.sources import preset_names
from tests.zoo import LLAMA, ids

ROOT = Path(__file__).parents[1]
ROOTS = (ROOT, ROOT / "precisionwrap", ROOT / "recipes")  # where the paths in a page start
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# The tests of the doctor and of the recipes run those pages.
TESTED_ELSEWHERE = ("doctor", "recipes", "data")
SNIPPETS = [
    pytest.param(code, id=page.stem)
    for page in PAGES
    if page.stem not in TESTED_ELSEWHERE
    for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
]


def run_snippet(code, folder):
    loader = [{"input_ids": tokens, "labels": tokens} for tokens in (ids(), ids())]
    with contextlib.chdir(folder):
        exec(
            code,
            {"pw": pw, "torch": torch, "model": LLAMA.build().bfloat16(), "loader": loader, "folder": folder},
        )


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippets_run(ranks, tmp_path, code):
    LLAMA.build().save_pretrained(tmp_path)
    ranks(2)(run_snippet, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def first_cells(page):
    """Of the page's first table."""
    table = re.search(r"(?m)(^\|.*\n)+", (ROOT / "docs" / page).read_text())[0]
    return set(re.findall(r"(?m)^\| `([\w.]+)` \|", table))


def names_in(page):
    return set(re.findall(r"`(\w+)[`( ]", (ROOT / "docs" / page).read_text()))


def test_the_policy_page_has_a_row_for_each_field_and_for_no_other():
    policy, rows = pw.Policy(), first_cells("policy.md")
    fields = set()
    for field in dataclasses.fields(policy):
        value = getattr(policy, field.name)
        if dataclasses.is_dataclass(value):
            fields |= {f"{field.name}.{inner.name}" for inner in dataclasses.fields(value)}
        else:
            fields.add(field.name)
    assert fields - rows == set()
    assert {row for row in rows - fields if row.partition(".")[0] not in fields} == set()


def test_the_other_references_name_all_that_there_is():
    assert {field.name for field in dataclasses.fields(pw.BackendConfig)} <= first_cells("backends.md")
    assert set(preset_names()) <= first_cells("choosing-a-policy.md")
    assert {*pw.__all__, *cli.RECIPES} <= names_in("api.md")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "CHANGELOG"], ids=lambda page: page.stem
)
def test_the_files_that_a_page_names_exist(page):
    text = page.read_text()
    folders = {path.name for root in ROOTS for path in root.iterdir() if (path / "__init__.py").exists()}
    folders |= {"conf", "docs", "examples"}
    paths = re.findall(rf"(?<![\w./~-])(?:{'|'.join(folders)})/[\w./-]*\w", text)
    paths += [f"{name.replace('.', '/')}.py" for name in re.findall(r"\bscripts\.[\w.]*\w", text)]
    assert [path for path in paths if not any((root / path).exists() for root in ROOTS)] == []
