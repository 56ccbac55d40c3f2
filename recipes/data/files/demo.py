"""The data that a recipe trains on when it is given none."""

import ast
import functools
import sysconfig
import warnings
from pathlib import Path


@functools.cache
def docstrings() -> list[dict[str, str]]:
    """Real text that every machine has: public functions, and the first paragraph of their docstrings."""
    records = []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        scopes = [(file.stem, tree.body)]
        scopes += [
            (f"{file.stem}.{node.name}", node.body) for node in tree.body if isinstance(node, ast.ClassDef)
        ]
        for scope, body in scopes:
            for node in body:
                if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                    summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                    signature = f"{scope}.{node.name}({ast.unparse(node.args)})"
                    if summary and len(signature) + len(summary) <= 300:
                        records.append({"question": signature, "answer": summary})
    return records
