"""Loading a checkpoint's weights and buffers into a model."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from precisionwrap.checkpoint.folder import Manifest
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.errors import CheckpointError, some
from precisionwrap.exporting.sources import Dithered
from precisionwrap.internals import modules, torch_private
from precisionwrap.optim.state.restore import Conversions
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision, store_part


def check(runtime: Runtime, manifest: Manifest, path: object) -> None:
    saved, unset = manifest["tensors"], _unset_buffers(runtime.model)
    shapes = {
        t.name: list(t.get().shape if t.is_buffer else t.shape) for t in runtime.plan.tensors if t.saved_names
    }
    # The checkpoint may come from before the model made such a buffer.
    optional = {buffer.name for buffer in runtime.plan.buffers if buffer.is_late}
    problems = [f"it lacks {name}" for name in shapes if name not in saved and name not in optional]
    problems += [f"the model lacks {name}" for name in saved if name not in shapes and name not in unset]
    problems += [
        f"{name} has shape {saved[name]['shape']}, not {shape}"
        for name, shape in shapes.items()
        if name in saved and saved[name]["shape"] != shape
    ]
    if problems:
        raise CheckpointError(
            f"{path} is of another model: {some(problems, 3)}. Build the model that was saved."
        )


def shards_to_load(runtime: Runtime, reader: Reader, already_loaded: Collection[str]) -> list[Shard]:
    """Those in the checkpoint, but for any that have just been given other values on purpose. Collective."""
    shards = [shard for shard in runtime.shards() if f"model.{shard.name}" in reader]
    if not already_loaded:
        return shards
    with runtime.ranks.all.together():
        mine = [shard.name for shard in shards if shard.name in already_loaded and _differs(shard, reader)]
    changed = {name for names in runtime.ranks.all.gather(mine) for name in names}
    return [shard for shard in shards if shard.name not in changed]


def load(
    runtime: Runtime, shards: list[Shard], reader: Reader, dithered: Dithered, converted: Conversions
) -> set[str]:
    """Returns what became of master24's hidden bits, if the policies differ in them."""
    notes = set()
    for shard in shards:
        weight, hidden = _read(reader, "model", shard), _read(reader, "hidden", shard)
        assert weight is not None
        shard.offered = None
        if weight.dtype != shard.plan.storage:
            converted.add(("weights", weight.dtype, shard.plan.storage))
        if hidden is not None and shard.hidden is not None:
            shard.local.copy_(weight)
            shard.hidden.copy_(hidden)
            shard.dithered_in = dithered.get(shard.name)
            continue
        store_part(shard, full_precision(weight, hidden), runtime.draw, dithered.get(shard.name))
        if shard.hidden is not None:
            notes.add("weights into 8 hidden bits")
        elif hidden is not None:
            notes.add("hidden bits into the weights")
    return notes


def load_buffers(
    runtime: Runtime,
    manifest: Manifest,
    reader: Reader,
    already_loaded: Collection[str],
    converted: Conversions,
) -> None:
    for plan in runtime.plan.buffers:
        if f"model.{plan.name}" in reader and plan.name not in already_loaded:
            buffer, values = plan.get(), reader.read(f"model.{plan.name}")
            if values.dtype != buffer.dtype:
                converted.add(("buffers", values.dtype, buffer.dtype))
            buffer.copy_(values.view(buffer.shape))
    for name, (module, attribute) in _unset_buffers(runtime.model).items():
        if f"model.{name}" in reader:
            values = reader.read(f"model.{name}").view(manifest["tensors"][name]["shape"])
            setattr(module, attribute, values.to(runtime.device))


def _differs(shard: Shard, reader: Reader) -> bool:
    """Under another policy every weight differs, and the checkpoint knows best how to convert it."""
    weight = _read(reader, "model", shard)
    assert weight is not None
    same_format = (
        weight.dtype == shard.plan.storage and (f"hidden.{shard.name}" in reader) == shard.plan.hidden_bits
    )
    return same_format and not torch.equal(weight, shard.local.cpu())


def _read(reader: Reader, part: str, shard: Shard) -> Tensor | None:
    key = f"{part}.{shard.name}"
    return reader.read(key, shard.start, shard.stop) if key in reader else None


def _unset_buffers(model: nn.Module) -> dict[str, modules.Slot]:
    """Those that are `None` for now, as one that the first forward fills is."""
    return {
        f"{path}.{name}" if path else name: (module, name)
        for path, module in modules.named_modules(model)
        for name, buffer in torch_private.buffers_of(module).items()
        if buffer is None
    }
