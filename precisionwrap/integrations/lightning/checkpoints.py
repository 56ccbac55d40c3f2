"""Lightning's checkpoints. The file holds whole weights, so `load_from_checkpoint` reads it as ever.

What only a resume needs, in a form that loads on any backend, stands in a folder beside it. There each save has a
subfolder, named by a token that the file holds too. An earlier one is removed only once the file has been replaced.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from precisionwrap.checkpoint.load import Checkpoint
from precisionwrap.checkpoint.save import save
from precisionwrap.errors import CheckpointError
from precisionwrap.integrations.lightning.parts import Parts
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.runtime.runtime import Runtime, runtime_of

KEY = "precisionwrap"  # of the token, in what stands for each optimizer's state in the file


def folder_of(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise CheckpointError(
            f"{path} is not on a file system. Keep checkpoints in a folder that all ranks see."
        )
    return Path(f"{Path(path).resolve()}.precisionwrap")  # resolved, because last.ckpt may be a link


def token_of(checkpoint: Mapping[str, Any], state: Mapping[str, Any]) -> str | None:
    """Of one optimizer's `state`, if that is in a folder. Before format 3, the file had one token, at its top."""
    return state.get(KEY) if state else checkpoint.get(KEY)


def save_training_state(
    path: str | os.PathLike[str], parts: Parts, optimizers: list[WrappedOptimizer]
) -> str:
    """Returns the token."""
    token = runtime_of(next(iter(parts.values()))).ranks.all.from_rank_0(uuid.uuid4().hex)
    averaged: set[Runtime] = set()
    for index, optimizer in enumerate(optimizers):
        for prefix, runtime in _trained_by(optimizer, parts).items():
            emas = [] if runtime in averaged else list(runtime.emas)
            save(folder_of(path) / token / _name(prefix, index), runtime, optimizer, token, True, emas)
            averaged.add(runtime)
    return token


def remove_earlier(path: str | os.PathLike[str], keep: Collection[str | None]) -> None:
    """Remove the state of all but these saves. It is only untidy if that fails."""
    if "://" in str(path) or not folder_of(path).is_dir():
        return
    if not any(keep):
        shutil.rmtree(folder_of(path), ignore_errors=True)
        return
    for earlier in folder_of(path).iterdir():
        if earlier.name not in keep:
            shutil.rmtree(earlier, ignore_errors=True)


def load_training_state(
    path: str | os.PathLike[str],
    tokens: Mapping[int, str],
    parts: Parts,
    optimizers: list[WrappedOptimizer],
    in_file: Collection[str],
) -> None:
    """`tokens` is by optimizer, and `in_file` has the names that Lightning has loaded from the file."""
    found: list[tuple[str, Runtime, Checkpoint]] = []
    for index, token in tokens.items():
        folder = folder_of(path) / token if (folder_of(path) / token).is_dir() else folder_of(path)
        for prefix, runtime in _trained_by(optimizers[index], parts).items():
            own = folder / _name(prefix, index)
            saved = (
                Checkpoint(own, runtime, optimizers[index])
                if runtime.ranks.all.from_rank_0(own.is_dir())
                else None
            )
            if saved is None or saved.extra != token:
                raise CheckpointError(
                    f"{folder_of(path)} is missing, or is from another save than {path}, and holds the optimizer's "
                    "state. Copy the two together, or load only the weights with load_from_checkpoint."
                )
            found.append((prefix, runtime, saved))
    averaged: set[Runtime] = set()
    for prefix, runtime, saved in found:
        saved.load({name.removeprefix(prefix) for name in in_file if name.startswith(prefix)})
        if runtime not in averaged:
            saved.fill_emas()
        averaged.add(runtime)


def _trained_by(optimizer: WrappedOptimizer, parts: Parts) -> dict[str, Runtime]:
    held = set(optimizer.held_shards())
    runtimes = {prefix: runtime_of(part) for prefix, part in parts.items()}
    return {prefix: runtime for prefix, runtime in runtimes.items() if not held.isdisjoint(runtime.shards())}


def _name(prefix: str, index: int) -> str:
    return f"{prefix}optimizer-{index}"
