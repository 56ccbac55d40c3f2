"""`save_checkpoint`."""

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precisionwrap.checkpoint import folder, tensors
from precisionwrap.checkpoint.layout import export_layout, gather_origins
from precisionwrap.checkpoint.optimizer_state import OptimizerState
from precisionwrap.checkpoint.tensors import Piece
from precisionwrap.errors import CheckpointError
from precisionwrap.policy import as_plain
from precisionwrap.runtime.runtime import Runtime, runtime_of

STATE_FILE = "state.pt"


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    trainable_only: bool = False,
) -> None:
    """Write a checkpoint that loads on any backend and world size. Collective; complete or absent.

    Args:
        path: A folder that all ranks see. A checkpoint that is there is replaced in one step.
        extra: Rank 0's is saved: tensors, numbers, strings, and lists and dicts of them.
        trainable_only: Leave frozen weights out, as for adapters on a base model that is kept elsewhere.
    """
    runtime = runtime_of(model)
    world = runtime.world
    with world.together():
        pieces, index = _model_pieces(runtime, trainable_only)
        moments = None if optimizer is None else OptimizerState(optimizer, runtime)
        moment_pieces, mine = moments.collect() if moments else ({}, {})
    params = {name: entry for part in reversed(world.gather(mine)) for name, entry in part.items()}
    state = {
        "extra": extra,
        "optimizer": moments and moments.summary(params),
        "origins": gather_origins(runtime),
        "reloads": runtime.reloads,
    }
    with world.together():
        content = _serialise(state) if world.rank == 0 else b""
        manifest = {"policy": as_plain(runtime.policy), "tensors": index, "export": export_layout(runtime)}

    def write(data: Path) -> None:
        tensors.write(data, pieces | moment_pieces, world)
        with world.together():
            if world.rank == 0:
                folder.write_durably(data / STATE_FILE, content)

    folder.publish(Path(path), manifest, write, world)


def _model_pieces(runtime: Runtime, trainable_only: bool) -> tuple[dict[str, Piece], dict[str, Any]]:
    pieces, index = {}, {}
    for shard in runtime.shards():
        saved = shard.plan.trainable or not (trainable_only or shard.plan.opaque)
        index[shard.name] = {"shape": list(shard.shape), "saved": saved}
        if saved and shard.owner:
            pieces[f"model.{shard.name}"] = Piece(shard.local, shard.shape, shard.start)
            if shard.hidden is not None:
                pieces[f"hidden.{shard.name}"] = Piece(shard.hidden, shard.shape, shard.start)
    for plan in runtime.plan.buffers:
        if plan.saved_names:
            buffer = plan.get().detach()
            index[plan.name] = {"shape": list(buffer.shape), "saved": True}
            if runtime.world.rank == 0:
                pieces[f"model.{plan.name}"] = Piece(buffer.reshape(-1), buffer.shape)
    return pieces, index


def _serialise(state: dict[str, Any]) -> bytes:
    """Refuse now what could not be loaded later."""
    stream = io.BytesIO()
    try:
        torch.save(state, stream)
        stream.seek(0)
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        stream.seek(0)
        if not unsafe:
            torch.load(stream, map_location="cpu", weights_only=True)
            return stream.getvalue()
        cause = ", ".join(sorted(unsafe))
    except (pickle.PickleError, AttributeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
    raise CheckpointError(
        f"extra, or the optimizer's groups, holds something that loads only by running code ({cause}). "
        "Use tensors, numbers, strings, lists and dicts, such as an object's state_dict()."
    )
