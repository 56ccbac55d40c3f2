"""Watches a function in this process, since a process for each case would spend its time on imports."""

import gc
import runpy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor, nn

from precisionwrap.backends.observe import local_of
from precisionwrap.diagnostics.checks import diagnose
from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.run import Run
from precisionwrap.diagnostics.trace import Trace, load, save, trace_of
from precisionwrap.diagnostics.watch.watcher import Watcher

ROOT = Path(__file__).parents[2]
STEPS = 8


def eager_updates() -> AbstractContextManager:
    """Compiling a policy's update kernel would take longer than all these cases together."""
    return torch.compiler.set_stance("force_eager")


def watch(train: Callable[[], object], folder: Path, steps: int = STEPS) -> object:
    folder.mkdir(parents=True, exist_ok=True)
    gc.freeze()  # hides other tests' models from the doctor's search of the heap, and makes it quick
    with Watcher(folder, steps), eager_updates():
        return train()


def watch_and_check_bits(train: Callable[[], nn.Module], folder: Path) -> None:
    watched = bits(watch(train, folder))
    with eager_updates():
        assert watched == bits(train()), "watching changed the training"


def example(script: str, *arguments: str) -> None:
    folder = ROOT / "examples"
    with patch("sys.argv", [script, *arguments]), patch("sys.path", [str(folder), *sys.path]):
        runpy.run_path(str(folder / script), run_name="__main__")


def read(folder: Path) -> Run:
    run = Run.read(folder)
    assert not run.failures, run.failures[0].traceback
    assert run.records, "nothing was recorded"
    return run


def findings(folder: Path) -> dict[str, Finding]:
    return {finding.code: finding for finding in diagnose(read(folder))}


def stored_trace(folder: Path) -> Trace:
    save(trace_of(read(folder), list(findings(folder))), folder)
    return load(folder)


def bits(model: nn.Module) -> list[bytes]:
    """All that training leaves behind on this rank, the state of the generator included."""
    tensors: list[Tensor] = [*map(local_of, (*model.parameters(), *model.buffers())), torch.get_rng_state()]
    return [tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors]
