"""The recipes are built on what a user's own recipe could import."""

import ast
import re

import precisionwrap as pw
from precisionwrap import tools
from tests.recipes.runs import ROOT

PUBLIC = {"precisionwrap", *(f"precisionwrap.{name}" for name in pw.__all__)}
PUBLIC |= {f"precisionwrap.tools.{name}" for name in tools.__all__}

PRIVATE_TORCH = "Private names of torch, and differences between versions, are kept in one place."
EXCEPTIONS = {
    "model/activations.py": ("precisionwrap.internals.", PRIVATE_TORCH),
    "model/compiled.py": ("precisionwrap.internals.", PRIVATE_TORCH),
    "model/loading.py": ("precisionwrap.internals.", PRIVATE_TORCH),
    "training/reproducible.py": ("precisionwrap.internals.", "Its error names modules as the library's do."),
    "output/disk.py": ("precisionwrap.checkpoint.", "The trial save comes before there is a model to save."),
}


def private_imports(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name for name in names if name.startswith("precisionwrap")} - PUBLIC


def test_the_recipes_import_only_public_names():
    folder = ROOT / "recipes"
    found = {file.relative_to(folder).as_posix(): private_imports(file) for file in folder.rglob("*.py")}
    found = {file: names for file, names in found.items() if names}
    assert found.keys() == EXCEPTIONS.keys()
    for file, (allowed, _) in EXCEPTIONS.items():
        assert [name for name in found[file] if not name.startswith(allowed)] == []


def test_the_reference_names_every_tool():
    section = (ROOT / "docs" / "api.md").read_text().partition("## Tools for a recipe")[2]
    assert set(tools.__all__) <= set(re.findall(r"`(\w+)[`(]", section))
