"""A folder of safetensors, streamed one tensor at a time from a live model or from a checkpoint."""

import json
import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.base.world import World
from precisionwrap.checkpoint import folder
from precisionwrap.checkpoint.layout import export_layout, gather_origins
from precisionwrap.checkpoint.load import read_state
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.errors import CheckpointError, some, warn
from precisionwrap.policy import fields
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.runtime.state import rank0_buffer
from precisionwrap.shards.files import DTYPES
from precisionwrap.shards.values import full_precision, sample_positions

Specs = dict[str, tuple[list[int], torch.dtype]]  # each tensor's shape and stored dtype
Stored = tuple[Tensor, Tensor | None]  # a flat tensor, and its hidden bits


@torch.no_grad()
def export(model: nn.Module, path: str | os.PathLike[str], dtype: torch.dtype | str | None = None) -> None:
    """Write weights that `from_pretrained` or `load_state_dict` reads without this package. Collective.

    A Hugging Face model gets its config too, and a peft model exports its adapter. `dtype=None` keeps the
    storage dtypes.
    """
    runtime = runtime_of(model)
    with runtime.world.together():
        layout = export_layout(runtime)
        plans = {plan.name: plan for plan in runtime.plan.tensors if plan.name in layout["keys"]}
        _refuse_absent(
            [name for name, plan in plans.items() if plan.opaque], "are quantised tensor subclasses"
        )
        target = None if dtype is None else fields.dtype("dtype", dtype)
    specs = {
        name: (list(plan.get().shape if plan.is_buffer else plan.shape), plan.storage)
        for name, plan in plans.items()
    }

    shards = {shard.name: shard for shard in runtime.shards()}

    def read(name: str) -> Stored:
        shard = shards.get(name)
        if shard is None:
            return rank0_buffer(plans[name], runtime.world).flatten(), None
        hidden = None if shard.hidden is None else shard.gather(shard.hidden, runtime.world).flatten()
        return shard.gather(shard.local, runtime.world).flatten(), hidden

    _write(Path(path), layout, specs, read, target, gather_origins(runtime), runtime.world)


def export_checkpoint(
    checkpoint: str | os.PathLike[str], path: str | os.PathLike[str], dtype: torch.dtype | str | None = None
) -> None:
    """What `export` would have written when the checkpoint was saved, in one process and without the model."""
    target = None if dtype is None else fields.dtype("dtype", dtype)
    world = World(torch.device("cpu"))
    manifest, data = folder.verify(Path(checkpoint), world)
    reader, layout, index = Reader(data), manifest["export"], manifest["tensors"]
    _refuse_absent(
        [name for name in layout["keys"] if not index[name]["saved"]], "were left out of the checkpoint"
    )
    specs = {
        name: (
            index[name]["shape"],
            reader.dtype(f"model.{name}") if f"model.{name}" in reader else torch.float32,
        )
        for name in layout["keys"]
    }

    def read(name: str) -> Stored:
        if f"model.{name}" not in reader:  # it has no elements
            return torch.empty(0), None
        hidden = reader.read(f"hidden.{name}") if f"hidden.{name}" in reader else None
        return reader.read(f"model.{name}"), hidden

    _write(Path(path), layout, specs, read, target, read_state(data)["origins"], world)


def _refuse_absent(names: list[str], why: str) -> None:
    if names:
        raise CheckpointError(
            f"{some(names)} {why}, so the export would be incomplete. Export a model with plain weights."
        )


def _write(
    path: Path,
    layout: dict[str, Any],
    specs: Specs,
    read: Callable[[str], Stored],
    target: torch.dtype | None,
    origins: dict[str, Any],
    world: World,
) -> None:
    dtypes = {
        name: target if target and dtype.is_floating_point and dtype.itemsize > 1 else dtype
        for name, (_, dtype) in specs.items()
    }
    # The widest first, which keeps every tensor aligned in a file that allows no gaps.
    order = sorted(specs, key=lambda name: -dtypes[name].itemsize)
    loss = _Loss(origins)

    def blocks() -> Iterator[Any]:
        yield _header({key: (specs[name][0], dtypes[name]) for name in order for key in layout["keys"][name]})
        for name in order:
            stored, hidden = read(name)
            exact = full_precision(stored, hidden)
            rounded = stored if dtypes[name] == stored.dtype else exact.to(dtypes[name])
            loss.note(name, exact, rounded)
            if world.rank == 0:
                yield from [rounded.cpu().view(torch.uint8).numpy()] * len(layout["keys"][name])

    staged, stream, failure = path / f".{layout['file']}.partial", blocks(), None
    try:
        if world.rank == 0:
            path.mkdir(parents=True, exist_ok=True)
            with staged.open("wb") as file:
                file.writelines(stream)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        failure = error
    for _ in stream:  # the other ranks' part in the gathers, and rank 0's too if its disk has failed
        pass
    with world.together():
        try:
            if failure:
                raise failure
            loss.refuse_overflow()
            if world.rank == 0:
                for name, text in layout["texts"].items():
                    text = _with_dtype(text, specs, dtypes) if name == "config.json" else text
                    (path / Path(name).name).write_text(text, encoding="utf-8")
                staged.replace(path / Path(layout["file"]).name)
        except OSError as error:
            raise CheckpointError(
                f"{path} was not written: {error}. Free some space, or export elsewhere."
            ) from None
        finally:
            if world.rank == 0 and staged.is_file():
                staged.unlink()
    loss.warn_if_most()


def _header(tensors: Specs) -> bytes:
    """safetensors' own writer needs every tensor in memory at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, (shape, dtype) in tensors.items():
        end = offset + math.prod(shape) * dtype.itemsize
        header[key], offset = {"dtype": codes[dtype], "shape": shape, "data_offsets": [offset, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _with_dtype(config: str, specs: Specs, dtypes: dict[str, torch.dtype]) -> str:
    """from_pretrained casts to the config's dtype, which would undo the training if it were the base's."""
    sizes: Counter[torch.dtype] = Counter()
    for name, dtype in dtypes.items():
        sizes[dtype] += math.prod(specs[name][0]) * dtype.is_floating_point
    name = fields.dtype_name(sizes.most_common(1)[0][0])
    values = json.loads(
        config,
        object_hook=lambda part: (
            {**part, "dtype": name} if "model_type" in part and "dtype" in part else part
        ),
    )
    return json.dumps({**values, "dtype": name}, indent=2) + "\n"


class _Loss:
    """What the export's dtype costs: from a sample, how much of the weights' movement it rounds back."""

    def __init__(self, origins: dict[str, Any]) -> None:
        self._origins = origins
        self._moved = self._lost = 0.0
        self._overflows: list[str] = []

    def note(self, name: str, exact: Tensor, rounded: Tensor) -> None:
        if rounded.dtype == torch.float16 and (rounded.isinf() & exact.isfinite()).any():
            self._overflows.append(name)
        if origin := self._origins.get(name):
            positions = sample_positions(len(exact)).to(exact.device)
            before = origin["values"]
            moved = (exact[positions].float().cpu() - before).square()
            self._moved += moved.sum().item()
            # Of dithered weights, just the right share crosses into the next cell.
            if origin["dithered"] != fields.dtype_name(rounded.dtype):
                self._lost += moved[rounded[positions].cpu() == before.to(rounded.dtype)].sum().item()

    def refuse_overflow(self) -> None:
        if self._overflows:
            raise CheckpointError(
                f"{some(self._overflows)} would overflow float16. Export in bfloat16 or float32."
            )

    def warn_if_most(self) -> None:
        if self._lost > self._moved / 2:
            warn(
                f"This export rounds {self._lost / self._moved:.0%} of the fine-tune away: those weights round "
                "to the values that they started from. Export with dtype float32."
            )
