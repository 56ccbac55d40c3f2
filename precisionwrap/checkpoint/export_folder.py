"""An export's folder. Files are written under hidden names, and take their own only when all are whole."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from precisionwrap.base.world import World
from precisionwrap.checkpoint.sources import Spec
from precisionwrap.errors import CheckpointError
from precisionwrap.shards.files import DTYPES

# A model's one file, one of its parts, or their index. The first group is the name that they share.
_WEIGHTS = re.compile(r"(\w+)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class ExportFolder:
    """All ranks make the same calls, and rank 0 alone touches the disk.

    A failure of the disk is held back until `commit`, because the other ranks are still gathering tensors with
    rank 0 and would be left waiting.
    """

    def __init__(self, path: Path, world: World) -> None:
        self._path, self._writes = path, world.rank == 0
        self._staged: dict[str, Path] = {}
        self._failure: OSError | None = None

    def append(self, name: str, content: bytes | Tensor) -> None:
        """Add to the end of a file, which is new on the first call."""
        if not self._writes or self._failure:
            return
        block: Any = content
        if isinstance(content, Tensor):
            block = content.contiguous().cpu().view(torch.uint8).numpy()
        try:
            if name not in self._staged:
                self._begin(name)
            with self._staged[name].open("ab") as file:
                file.write(block)
        except OSError as error:
            self._failure = error

    def commit(self) -> None:
        """Give the files their names, and remove what is left of an earlier model's weights."""
        try:
            if self._failure:
                raise self._failure
            for staged in self._staged.values():
                with staged.open("ab") as file:
                    os.fsync(file.fileno())
            for name, staged in self._staged.items():
                staged.replace(self._path / name)
            for stale in set(self._earlier_weights()):
                stale.unlink()
        except OSError as error:
            raise CheckpointError(
                f"{self._path} was not written: {error}. Free some space, or export elsewhere."
            ) from None

    def discard(self) -> None:
        """Remove the files that have not been given their names."""
        for staged in self._staged.values():
            with contextlib.suppress(OSError):
                staged.unlink()

    def _begin(self, name: str) -> None:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise OSError(f"its file {name} would lie outside it")
        file = self._path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        self._staged[name] = file.with_name(f".{file.name}.partial")
        self._staged[name].write_bytes(b"")

    def _earlier_weights(self) -> Iterator[Path]:
        """Files that hold the same model's weights in another number of parts, which a loader might prefer."""
        written = {self._path / name for name in self._staged}
        stems = {(file.parent, match[1]) for file in written if (match := _WEIGHTS.fullmatch(file.name))}
        for folder, stem in stems:
            for file in folder.iterdir():
                if (match := _WEIGHTS.fullmatch(file.name)) and match[1] == stem and file not in written:
                    yield file


def split_file(
    name: str, specs: dict[str, Spec], limit: int | None
) -> tuple[dict[str, list[str]], str | None]:
    """The keys of each file, if no file is to pass `limit` bytes, and the index that several files need."""
    if limit is None or sum(map(_bytes, specs.values())) <= limit:
        return {name: list(specs)}, None
    from huggingface_hub import split_state_dict_into_shards_factory

    pattern = name.replace(".safetensors", "{suffix}.safetensors")
    split = split_state_dict_into_shards_factory(
        specs, get_storage_size=_bytes, filename_pattern=pattern, max_shard_size=limit
    )
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    return split.filename_to_tensors, json.dumps(index, indent=2, sort_keys=True) + "\n"


def safetensors_header(specs: dict[str, Spec]) -> bytes:
    """What comes before the tensors' bytes. safetensors' own writer needs every tensor in memory at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, spec in specs.items():
        span = [offset, offset + _bytes(spec)]
        header[key] = {"dtype": codes[spec.dtype], "shape": list(spec.shape), "data_offsets": span}
        offset += _bytes(spec)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # so that the tensors start on a multiple of 8
    return struct.pack("<Q", len(text)) + text


def _bytes(spec: Spec) -> int:
    return spec.shape.numel() * spec.dtype.itemsize
