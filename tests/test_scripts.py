"""Most scripts take too long for CI, so at least all that they import from this project must exist."""

import ast
import importlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = sorted([*ROOT.glob("scripts/*/*.py"), *ROOT.glob("examples/*.py")])
OURS = ("precisionwrap", "recipes", "scripts", "tests")


def exists(module, name):
    found = importlib.import_module(module)
    is_package = hasattr(found, "__path__")
    return hasattr(found, name) or (is_package and importlib.util.find_spec(f"{module}.{name}") is not None)


@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_a_script_imports_only_what_exists(file):
    names = []
    for node in ast.walk(ast.parse(file.read_text())):  # many import inside their functions
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in OURS:
            names += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pw":
            names.append(("precisionwrap", node.attr))
    assert [name for name in names if not exists(*name)] == []
