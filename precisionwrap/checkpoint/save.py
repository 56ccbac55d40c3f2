"""`save_checkpoint`."""

import copy
import io
import os
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from precisionwrap.averages.ema import Ema
from precisionwrap.backends.base import is_distributed
from precisionwrap.checkpoint import average, folder, frozen, module_state, packed, tensors
from precisionwrap.checkpoint.checksums import Fingerprints, summing
from precisionwrap.checkpoint.optimizer_state import OptimizerState
from precisionwrap.checkpoint.tensors import FlatRange
from precisionwrap.checkpoint.writers import shards_to_write
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting.layout import Layout
from precisionwrap.exporting.sources import dithered_dtypes
from precisionwrap.exporting.trace import export_layout
from precisionwrap.internals.nested import tensors_in
from precisionwrap.policy import as_plain
from precisionwrap.policy.fields import dtype_name
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard


def save_checkpoint(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Any = None,
    *,
    trainable_only: bool = False,
    ema: Ema | None = None,
) -> None:
    """Write a checkpoint that loads on any backend and world size. Collective. A failure loses no earlier one.

    Args:
        path: A folder that all ranks see. A checkpoint that is there is replaced in one step.
        extra: Rank 0's is saved: tensors, numbers, strings, and lists and dicts of them.
        trainable_only: Leave frozen weights out, as for adapters on a base model that is kept elsewhere.
        ema: The model's moving average, to save with it.
    """
    save(Path(path), runtime_of(model), optimizer, extra, trainable_only, [] if ema is None else [ema])


def save(
    path: Path,
    runtime: Runtime,
    optimizer: Optimizer | None,
    extra: Any,
    trainable_only: bool,
    emas: Sequence[Ema] = (),
    files: Mapping[str, bytes] | None = None,
    *,
    alone: bool = False,
) -> None:
    """`save_checkpoint`, with any number of averages.

    Args:
        files: Rank 0's, such as a tokenizer's. They go into the checkpoint's export.
        alone: Only rank 0 makes the call, and writes it all. That takes a backend that does not shard.
    """
    world = Group(runtime.device) if alone else runtime.ranks.all
    if not alone:
        runtime.backend.meetings.meet("save_checkpoint()")
    runtime.plan.notice_buffers(runtime.model)
    with world.together():
        runtime.refuse_while_applied("save_checkpoint()")
        for ema in emas:
            average.require_own(ema, runtime)
        averages, of_modules = [ema.saved() for ema in emas], module_state.collect(runtime.model)
    layout, export_entry = _layout_or_why_not(runtime, world)
    left_out = _left_out(runtime, layout, trainable_only)
    never_loaded = left_out | {plan.name for plan in runtime.plan.params if plan.packed}
    mine = set(runtime.shards()) if alone else shards_to_write(runtime)
    with world.together():
        _refuse_shards(extra, runtime)
        pieces, index = _model_pieces(runtime, left_out, mine)
        pieces |= average.pieces(averages, mine)
        moments = None if optimizer is None else OptimizerState(optimizer, runtime)
        moment_pieces, entries = moments.collect(mine) if moments else ({}, {})
    params = {name: entry for part in reversed(world.gather(entries)) for name, entry in part.items()}
    state = {
        "extra": extra,
        "optimizer": moments and moments.summary(params),
        "averages": list(map(average.summary, averages)),
        "modules": of_modules,
        "files": {
            name: torch.tensor(np.frombuffer(content, np.uint8)) for name, content in (files or {}).items()
        },
        "dithered": {name: dtype and dtype_name(dtype) for name, dtype in dithered_dtypes(runtime).items()},
        "frozen": frozen.fingerprints(runtime, never_loaded, world),
        "computed": layout.computed if layout else {},
        "reloads": runtime.reloads,
        "updates": runtime.updates,
    }
    with world.together():
        content = _serialise(_with_python_numbers(state)) if world.rank == 0 else b""
    manifest = {"policy": as_plain(runtime.policy), "tensors": index, "export": export_entry}

    def write(data: Path) -> Fingerprints:
        written = tensors.write(data, pieces | moment_pieces, world)
        with world.together():
            if world.rank == 0:
                with summing(data / folder.STATE_FILE, written) as stream:
                    stream.write(content)
        return written

    folder.publish(path, manifest, write, world)


def _layout_or_why_not(runtime: Runtime, world: Group) -> tuple[Layout | None, dict[str, Any]]:
    """The export's layout, and the manifest's entry for it. A model that cannot be exported is still saved."""
    try:
        layout = export_layout(runtime, world)
    except CheckpointError as error:
        return None, {"error": str(error)}
    return layout, layout.as_plain()


def _left_out(runtime: Runtime, layout: Layout | None, trainable_only: bool) -> set[str]:
    """The frozen weights that are not saved. Some belong to an adapter's files, and those always are."""
    of_adapters = set(layout.model_sources()) if layout and layout.library == "peft" else set()
    return {
        plan.name
        for plan in runtime.plan.params
        if plan.opaque or (trainable_only and not plan.trainable and plan.name not in of_adapters)
    }


def _refuse_shards(extra: Any, runtime: Runtime) -> None:
    """Every rank would load rank 0's part of such a tensor as its own."""
    sharded = [shard for shard in runtime.shards() if 0 < len(shard.local) < shard.plan.numel]
    addresses = {shard.local.data_ptr() for shard in sharded}
    for tensor in tensors_in(extra):
        if is_distributed(tensor) or (not tensor.is_sparse and tensor.data_ptr() in addresses):
            raise CheckpointError(
                "extra holds a tensor that is only one rank's part of a whole. Pass whole tensors, such as "
                "those of full_state_dict(model) or tensor.full_tensor(), or save it as a model of its own."
            )


def _with_python_numbers(value: Any) -> Any:
    """numpy's numbers load only by running code. A schedule written with numpy makes the rate one of them."""
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if type(value) in (list, tuple, set):
        return type(value)(map(_with_python_numbers, value))
    if isinstance(value, dict):
        converted = copy.copy(value)  # of the same kind, such as MultiStepLR's Counter
        converted.clear()
        for key, item in value.items():
            converted[_with_python_numbers(key)] = _with_python_numbers(item)
        return converted
    return value


def _model_pieces(
    runtime: Runtime, left_out: set[str], mine: set[Shard]
) -> tuple[dict[str, FlatRange], dict[str, Any]]:
    pieces: dict[str, FlatRange] = {}
    index = {}
    for shard in runtime.shards():
        saved = shard.name not in left_out
        index[shard.name] = {"shape": list(shard.shape), "saved": saved}
        if shard.plan.packed:
            index[shard.name] |= packed.entry(shard.plan)
            pieces |= packed.pieces(runtime, shard.plan) if saved else {}
        elif saved and shard in mine:
            pieces[f"model.{shard.name}"] = FlatRange(shard.local, shard.shape, shard.start)
            if shard.hidden is not None:
                pieces[f"hidden.{shard.name}"] = FlatRange(shard.hidden, shard.shape, shard.start)
    for plan in runtime.plan.buffers:
        if plan.saved_names:
            buffer = plan.get().detach()
            index[plan.name] = {"shape": list(buffer.shape), "saved": True}
            if runtime.ranks.all.rank == 0:
                pieces[f"model.{plan.name}"] = FlatRange(buffer.reshape(-1), buffer.shape)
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
        f"extra, a module's extra state or an optimizer's group holds something that loads only by running code "
        f"({cause}). Use tensors, numbers, strings, lists and dicts, such as an object's state_dict()."
    )
