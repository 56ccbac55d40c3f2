"""Attaches the doctor to each Python process that the watched command starts, once it imports torch.

The doctor puts this folder on PYTHONPATH. That reaches ranks that a script or a launcher spawns, and
waiting for the script's own import lets it set torch's environment variables first.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _AttachAfterImport:
    # A script that imports precisionwrap first reaches torch while that package is half loaded.
    names = ("torch", "precisionwrap")

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.names or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_attach(module: Any) -> None:
            sys.meta_path.remove(self)
            execute(module)
            _attach()

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _attach() -> None:
    # The doctor's own copy of the package, even where the script could not import it.
    home = os.path.abspath(os.path.join(_HERE, "..", "..", ".."))
    sys.path.insert(0, home)
    try:
        importlib.import_module("precisionwrap")
    finally:
        sys.path.remove(home)
    importlib.import_module("precisionwrap.diagnostics.watch.attach").attach()


def _run_shadowed() -> None:
    """Python runs only the first `sitecustomize` on its path, and the user's may matter."""
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
sys.meta_path.insert(0, _AttachAfterImport())
_run_shadowed()
