"""Lightning's checkpoints. The file holds whole weights, so `load_from_checkpoint` reads it as ever. What only
a resume needs, in a form that loads on any backend, stands in a folder beside it."""

import os
import uuid
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from precisionwrap.base import modules, torch_private
from precisionwrap.checkpoint.load import load_checkpoint
from precisionwrap.checkpoint.save import save_checkpoint
from precisionwrap.errors import CheckpointError
from precisionwrap.integrations.lightning.parts import Parts
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.runtime.state import full_state_dict

KEY = "precisionwrap"  # in the file, a token that the folder holds too


def folder_of(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise CheckpointError(
            f"{path} is not on a file system. Keep checkpoints in a folder that all ranks see."
        )
    return Path(f"{Path(path).resolve()}.precisionwrap")  # resolved, because last.ckpt may be a link


def whole_state(module: nn.Module, parts: Parts) -> dict[str, Tensor]:
    """The module's state dict, on rank 0. Collective."""
    state = _loose_buffers(module, parts)
    for prefix, part in parts.items():
        state |= {prefix + name: tensor for name, tensor in full_state_dict(part, rank0_only=True).items()}
    return state


def load_whole_state(module: nn.Module, parts: Parts, state: dict[str, Tensor], strict: bool) -> None:
    for prefix, part in parts.items():
        own = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
        part.load_state_dict(own, strict=strict)
    for name, buffer in _loose_buffers(module, parts).items():
        if name in state:
            buffer.copy_(state[name])


def _loose_buffers(module: nn.Module, parts: Parts) -> dict[str, Tensor]:
    return {
        name: buffer
        for buffer, slots in modules.held(module, buffers=True)
        for name, slot in slots.items()
        if not name.startswith(tuple(parts)) and torch_private.is_persistent(*slot)
    }


def save_training_state(
    path: str | os.PathLike[str], parts: Parts, optimizers: list[WrappedOptimizer]
) -> str:
    """Returns rank 0's token."""
    token = uuid.uuid4().hex
    for name, part, optimizer in _pairs(parts, optimizers):
        save_checkpoint(folder_of(path) / name, part, optimizer, token, trainable_only=True)
    return token


def load_training_state(
    path: str | os.PathLike[str], token: str, parts: Parts, optimizers: list[WrappedOptimizer]
) -> None:
    folder = folder_of(path)
    if not folder.is_dir():
        raise CheckpointError(
            f"{folder} is missing, and holds the optimizer's state. Copy it with the checkpoint, or load only "
            "the weights with load_from_checkpoint."
        )
    for name, part, optimizer in _pairs(parts, optimizers):
        if load_checkpoint(folder / name, part, optimizer) != token:
            raise CheckpointError(
                f"{folder} and {path} come from different saves, as after a run that was stopped while saving. "
                "Resume from another checkpoint."
            )


def _pairs(parts: Parts, optimizers: list[WrappedOptimizer]) -> list[tuple[str, Any, WrappedOptimizer]]:
    """Each part with each optimizer that trains it, and a folder's name for the two."""
    return [
        (f"{prefix}optimizer-{index}", part, optimizer)
        for prefix, part in parts.items()
        for index, optimizer in enumerate(optimizers)
        if not set(optimizer._held()).isdisjoint(runtime_of(part).shards())
    ]
