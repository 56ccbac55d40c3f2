"""Which script this process runs, and who owns its training loop."""

import sys
import traceback
from pathlib import Path

from precisionwrap.diagnostics.records import Framework

_LOOPS: dict[str, Framework] = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
_ACCELERATORS = ("accelerate.accelerator", "precisionwrap.integrations.accelerate.base")
# Other projects have a package named `recipes` too. Ours lies beside precisionwrap.
_RECIPE_LOOP = Path(__file__).resolve().parents[3] / "recipes" / "training" / "loop.py"


def script_name() -> str | None:
    """As `python` was given it. A launcher is another process, so its name never comes out."""
    main = sys.modules["__main__"]
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if spec is not None and spec.name != "__main__":
        return str(spec.name).removesuffix(".__main__")
    if file is None:
        return None
    path = Path(file)
    return path.parent.name if path.name == "__main__.py" else path.name


def framework() -> Framework:
    """Call this within backward. A script may import a framework, and still write its own loop."""
    found: Framework = "loop"
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        if module in _LOOPS:
            return _LOOPS[module]
        if module == "recipes.training.loop" and Path(frame.f_code.co_filename).resolve() == _RECIPE_LOOP:
            return "recipe"
        if module in _ACCELERATORS:
            found = "accelerate"  # unless a framework further out is built on it
    return found
