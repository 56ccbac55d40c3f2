"""The manual's Python snippets run, on two ranks, and its links lead somewhere."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

import precisionwrap as pw
from precisionwrap.policy import as_plain
from tests.zoo import LLAMA, ids

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# The pages on the doctor and the recipes are run by those parts' own tests.
LIBRARY = ("README", "api", "backends", "checkpoints", "choosing-a-policy", "ema", "migrating", "policy")
LIBRARY += ("fp32-logits", "lean", "optimizers", "reproducible")
SNIPPETS = [
    pytest.param(code, id=page.stem)
    for page in PAGES
    if page.stem in LIBRARY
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


def test_the_reference_names_every_field_and_export():
    assert all(f"| `{field}" in (ROOT / "docs/policy.md").read_text() for field in as_plain(pw.Policy()))
    assert all(f"`{name}" in (ROOT / "docs/api.md").read_text() for name in pw.__all__)
