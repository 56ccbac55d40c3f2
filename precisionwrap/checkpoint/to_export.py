"""An export from a checkpoint, in one process and without the model."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from precisionwrap.checkpoint import folder
from precisionwrap.checkpoint.load import read_state
from precisionwrap.checkpoint.packed import SavedWeight
from precisionwrap.checkpoint.tensors import Reader
from precisionwrap.errors import CheckpointError
from precisionwrap.exporting.layout import Layout, Library
from precisionwrap.exporting.sources import Dithered, Spec, Values, refuse_absent
from precisionwrap.exporting.write import write_export
from precisionwrap.model_libraries import peft
from precisionwrap.policy import fields
from precisionwrap.ranks.group import Group
from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.values import Draw, full_precision


def export_checkpoint(
    checkpoint: str | os.PathLike[str], path: str | os.PathLike[str], dtype: torch.dtype | str | None = None
) -> None:
    """What `export` would have written when the checkpoint was saved."""
    if dtype is not None:
        fields.dtype("dtype", dtype)  # before the long wait for the checksums
    world = Group(torch.device("cpu"))
    manifest, data = folder.verify(Path(checkpoint), world)
    state = read_state(data)
    layout = _saved_layout(manifest, state["computed"])
    draw = Draw(manifest["policy"]["seed"], state["updates"])
    source = CheckpointSource(Reader(data), manifest["tensors"], state["dithered"], draw)
    write_export(Path(path).expanduser(), layout, source, dtype, world, state["files"])


def _saved_layout(manifest: dict[str, Any], computed: dict[str, Tensor]) -> Layout:
    """The layout that a checkpoint carries."""
    plain = manifest["export"]
    if "error" in plain:
        raise CheckpointError(plain["error"])
    if manifest["format"] == 1:
        return _format_1_layout(plain, manifest["tensors"])
    weights = {
        file: {key: Arrangement.from_plain(arrangement) for key, arrangement in tensors.items()}
        for file, tensors in plain["weights"].items()
    }
    return Layout(
        plain["library"], weights, plain["texts"], plain["protected"], computed, plain.get("metadata", {})
    )


def _format_1_layout(plain: dict[str, Any], index: dict[str, Any]) -> Layout:
    """It has one file, and for each tensor the keys that hold it as it is."""
    tensors = {
        key: Arrangement(tuple(index[name]["shape"]), name)
        for name, keys in plain["keys"].items()
        for key in keys
    }
    library: Library = "torch"
    if peft.CONFIG_FILE in plain["texts"]:
        library = "peft"
    elif "config.json" in plain["texts"]:
        library = "transformers"
    return Layout(library, {plain["file"]: tensors}, plain["texts"], protected={})


class CheckpointSource:
    """The `Source` of an export's values."""

    def __init__(self, reader: Reader, index: dict[str, Any], dithered: Dithered, draw: Draw) -> None:
        """`index` is the manifest's `tensors`."""
        self._reader, self._index, self.dithered, self.draw = reader, index, dithered, draw
        self._held: dict[str, Tensor] = {}
        self._packed: SavedWeight | None = None

    def specs(self, names: list[str]) -> dict[str, Spec]:
        refuse_absent(
            [name for name in names if not self._index[name]["saved"]], "were left out of the checkpoint"
        )
        specs = {}
        for name in names:
            has_elements = f"model.{name}" in self._reader
            dtype = self._reader.dtype(f"model.{name}") if has_elements else torch.float32
            if "packed" in self._index[name]:
                dtype = fields.dtype(name, self._index[name]["dtype"])
            specs[name] = Spec(torch.Size(self._index[name]["shape"]), dtype)
        return specs

    def read(self, name: str, start: int, stop: int) -> Values:
        if "packed" in self._index[name]:
            if self._packed is None or self._packed.name != name:
                self._packed = SavedWeight(self._reader, name, self._index[name])
            dequantised = self._packed.read(start, stop)
            return Values(dequantised, dequantised)
        keys = f"model.{name}", f"hidden.{name}"
        if keys[0] not in self._held:
            # torch loads a rank's whole part of a tensor for any range of it, so hold one tensor at a time.
            self._held.clear()
            self._held.update({key: self._reader.read(key) for key in keys if key in self._reader})
        stored = self._held[keys[0]][start:stop]
        hidden = self._held[keys[1]][start:stop] if keys[1] in self._held else None
        return Values(stored, full_precision(stored, hidden))
