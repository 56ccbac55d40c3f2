"""`load_checkpoint`."""

import os
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.checkpoint import folder, frozen
from precisionwrap.checkpoint.average import AverageState
from precisionwrap.checkpoint.folder import STATE_FILE
from precisionwrap.checkpoint.optimizer_state import Conversions, OptimizerState
from precisionwrap.checkpoint.sources import Dithered
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.errors import CheckpointError, some, warn
from precisionwrap.optim.ema import Ema, emas_of
from precisionwrap.policy import Policy, as_plain, fields
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import dither_together, full_precision, store


@torch.no_grad()
def load_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    ema: Ema | None = None,
) -> Any:
    """Load a checkpoint from any backend, world size and policy. Returns its `extra`. Collective.

    Every check comes first, so an error leaves the model, the optimizer and the average as they were.
    """
    runtime = runtime_of(model)
    world = runtime.world
    with world.together():
        runtime.refuse_while_applied("load_checkpoint()")
        average = None if ema is None else AverageState(ema, runtime)
    manifest, data = folder.verify(Path(path), world)
    with world.together():
        reader, state = Reader(data), read_state(data)
        _check_model(runtime, manifest["tensors"], path)
        moments = None if optimizer is None else OptimizerState(optimizer, runtime)
        if moments and state["optimizer"] is None:
            raise CheckpointError(f"{path} holds no optimizer state. Load it without the optimizer.")
        if moments:
            moments.check(state["optimizer"])
        if average:
            average.check(state.get("average"), path)
    frozen.require_same(runtime, state.get("frozen", {}), path)

    saved = as_plain(Policy(**manifest["policy"]))  # a field that it predates takes its default
    if manifest["format"] < 3 and saved["clip"]["max_norm"] == 1 and runtime.policy.clip.max_norm == "auto":
        saved["clip"]["max_norm"] = "auto"  # what the presets then had
    changes = [
        f"{key} was {saved[key]}" for key, value in as_plain(runtime.policy).items() if saved[key] != value
    ]
    # Under its own policy a checkpoint holds every bit. Under another it may need dither, which must be fresh.
    runtime.reloads = state.get("reloads", 0) + (1 if changes else 0)
    runtime.updates = state["updates"]
    converted: Conversions = set()
    runtime.release()
    loaded = [shard for shard in runtime.shards() if f"model.{shard.name}" in reader]
    with world.together():
        rebuilt = _load_model(runtime, loaded, reader, state["dithered"], converted)
        if moments:
            moments.restore(state["optimizer"], reader, converted)
        if average:
            average.restore(state["average"], reader)
    if changes:
        dither_together(loaded, runtime.draw, world)
    runtime.backend.note_change([shard for shard in loaded if shard.plan.trainable])

    for other in emas_of(runtime):
        if other is not ema and not other.has_averaged:
            other.restart()
    if average:
        average.warn_if_converted(state["average"], path)
    elif any(other.has_averaged for other in emas_of(runtime)):
        warn(
            f"{path} was loaded without ema, so the model's Ema still averages the weights from before. "
            "Pass ema=ema, or build the Ema after loading."
        )
    if changes:
        done = sorted(
            {f"{what} from {dtype_name(a)} to {dtype_name(b)}" for what, a, b in converted} | rebuilt
        )
        warn(
            f"{path} was saved under another policy ({'; '.join(changes)}). Converted: {', '.join(done) or 'nothing'}."
        )
    return state["extra"]


def read_state(data: Path) -> dict[str, Any]:
    """The state file, with what earlier formats lack filled in."""
    try:
        state = torch.load(data / STATE_FILE, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{data / STATE_FILE} could be loaded only by running code, so it was not."
        ) from None
    if "origins" in state:  # formats 1 and 2
        state["dithered"] = {name: origin["dithered"] for name, origin in state.pop("origins").items()}
        wrapper = state["optimizer"] and state["optimizer"]["wrapper"]
        state["updates"] = wrapper["steps"] if wrapper else 0
    state["dithered"] = {
        name: dtype and fields.dtype(name, dtype) for name, dtype in state["dithered"].items()
    }
    return state


def _check_model(runtime: Runtime, saved: dict[str, Any], path: object) -> None:
    shapes = {
        t.name: list(t.get().shape if t.is_buffer else t.shape) for t in runtime.plan.tensors if t.saved_names
    }
    problems = [f"it lacks {name}" for name in shapes if name not in saved]
    problems += [f"the model lacks {name}" for name in saved if name not in shapes]
    problems += [
        f"{name} has shape {saved[name]['shape']}, not {shape}"
        for name, shape in shapes.items()
        if name in saved and saved[name]["shape"] != shape
    ]
    if problems:
        raise CheckpointError(
            f"{path} is of another model: {some(problems, 3)}. Build the model that was saved."
        )


def _load_model(
    runtime: Runtime, shards: list[Shard], reader: Reader, dithered: Dithered, converted: Conversions
) -> set[str]:
    """Returns what became of master24's hidden bits, if the policies differ in them."""
    notes = set()
    for shard in shards:
        weight, hidden = (
            reader.read(key, shard.start, shard.stop) if key in reader else None
            for key in (f"model.{shard.name}", f"hidden.{shard.name}")
        )
        assert weight is not None
        if weight.dtype != shard.plan.storage:
            converted.add(("weights", weight.dtype, shard.plan.storage))
        if hidden is not None and shard.hidden is not None:
            shard.local.copy_(weight)
            shard.hidden.copy_(hidden)
            shard.dithered_in = dithered.get(shard.name)
        else:
            read = partial(_range_of, full_precision(weight, hidden), shard.start)
            store(shard, read, runtime.draw, dithered.get(shard.name))
            if shard.hidden is not None:
                notes.add("weights into 8 hidden bits")
            elif hidden is not None:
                notes.add("hidden bits into the weights")
    for plan in runtime.plan.buffers:
        if f"model.{plan.name}" in reader:
            buffer, values = plan.get(), reader.read(f"model.{plan.name}")
            if values.dtype != buffer.dtype:
                converted.add(("buffers", values.dtype, buffer.dtype))
            buffer.copy_(values.view(buffer.shape))
    return notes


def _range_of(values: Tensor, first: int, start: int, stop: int) -> Tensor:
    return values[start - first : stop - first]
