"""The source's shape, beyond the layers that `lint-imports` checks."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for package in ("precisionwrap", "recipes")
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(module):
    """(module, name) for each import of our own code, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in TREES)
        elif isinstance(node, ast.ImportFrom) and node.module in TREES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, None) if inner in TREES else (node.module, alias.name)


def package_of(module):
    return ".".join(module.split(".")[:2])


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_files_import_each_other_in_a_circle():
    graph = {module: {source for source, _ in imports_of(module)} - {module} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)  # a circle raises


def test_no_file_imports_a_private_name():
    assert not [
        (module, name) for module in TREES for _, name in imports_of(module) if is_private(name or "")
    ]


def test_no_package_uses_a_private_member_of_another():
    defined, used = defaultdict(set), set()
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(package_of(module))
            elif isinstance(node, ast.Attribute) and is_private(node.attr):
                if ast.unparse(node.value) not in ("self", "cls", "super()"):
                    used.add((module, node.attr))
                elif isinstance(node.ctx, ast.Store):
                    defined[node.attr].add(package_of(module))
    # A name that none of our packages defines is another library's. So are these, which torch has as well.
    ours = defined.keys() - {"_apply", "_buffers", "_parameters", "_params"}
    assert not [
        (module, name) for module, name in used if name in ours and package_of(module) not in defined[name]
    ]
