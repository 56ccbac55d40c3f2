"""What the machine must have, and the wheels that make up for what an offline one lacks."""

import importlib.util
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

# Each module that precisionwrap and its tests import first, and the name that pip knows it by.
REQUIRED = {
    "torch": "torch",
    "transformers": "transformers",
    "peft": "peft",
    "torchao": "torchao",
    "hydra": "hydra-core",
    "omegaconf": "omegaconf",
    "pydantic": "pydantic",
}


def install_wheels(wheels: Path, site: Path) -> None:
    """Into a folder of their own, so that the machine's packages stay as they are."""
    if files := sorted(wheels.glob("*.whl")):
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", str(site)]
        if subprocess.run([sys.executable, "-m", "pip", "install", *options, *files]).returncode:
            sys.exit(
                f"pip could not install {wheels}. Make it again with scripts/gpu/gather_wheels, or delete it."
            )
        sys.path.append(str(site))


def missing(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if importlib.util.find_spec(module) is None]


def require_packages() -> None:
    if names := [REQUIRED[module] for module in missing(REQUIRED)]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(names)}, so no part can run. Do one of these:\n"
            "- Set PYTHON to an interpreter that has them.\n"
            f"- With a network: {sys.executable} -m pip install {' '.join(names)}\n"
            "- Without one: run scripts/gpu/gather_wheels on a machine that has one, and copy .wheels/ here.\n"
            "  It brings torchao, Hydra and pydantic, but not torch, transformers or peft."
        )
