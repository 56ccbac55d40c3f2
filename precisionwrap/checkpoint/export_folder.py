"""An export's folder. Files are written under hidden names, and take their own only when all are whole."""

import contextlib
import json
import os
import re
import struct
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import torch
from torch import Tensor

from precisionwrap.checkpoint.sources import Spec
from precisionwrap.errors import CheckpointError
from precisionwrap.ranks.group import Group
from precisionwrap.shards.files import DTYPES

# A model's one file, one of its parts, or their index. The first group is the name that they share.
_WEIGHTS = re.compile(r"(\w+)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class ExportFolder:
    """All ranks make the same calls, and rank 0 alone touches the disk.

    A failure of the disk is held back until `commit`, because the other ranks are still gathering tensors with
    rank 0 and would be left waiting.
    """

    def __init__(self, path: Path, world: Group) -> None:
        self._path, self._writes = path, world.rank == 0
        self._staged: dict[Path, Path] = {}  # for each file, its hidden name
        self._streams: dict[str, BinaryIO] = {}
        self._failure: OSError | None = None

    def append(self, name: str, content: bytes | Tensor) -> None:
        """Add to the end of a file, which is new on the first call."""
        if not self._writes or self._failure:
            return
        block: Any = content
        if isinstance(content, Tensor):
            block = content.contiguous().cpu().view(torch.uint8).numpy()
        try:
            # The file stays open, because a bucket mount uploads the whole of it at every close.
            if name not in self._streams:
                self._streams[name] = self._begin(name)
            self._streams[name].write(block)
        except OSError as error:
            self._failure = error

    def commit(self) -> None:
        """Give the files their names."""
        try:
            if self._failure:
                raise self._failure
            for stream in self._streams.values():
                stream.close()
            move_into_place(self._staged)
        except OSError as error:
            raise CheckpointError(
                f"{self._path} was not written: {error}. Free some space, or export to another disk, which "
                "must be able to rename a file."
            ) from None

    def discard(self) -> None:
        """Remove the files that have not been given their names."""
        for stream in self._streams.values():
            with contextlib.suppress(OSError):
                stream.close()
        for staged in self._staged.values():
            with contextlib.suppress(OSError):
                staged.unlink()

    def _begin(self, name: str) -> BinaryIO:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise OSError(f"its file {name} would lie outside it")
        file = self._path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        self._staged[file] = file.with_name(f".{file.name}.partial")
        return self._staged[file].open("wb")


def move_into_place(staged: dict[Path, Path]) -> None:
    """Give a model's files their names, and remove what is left of an earlier model's weights.

    `staged` has, for each file, the one that holds its content. No call renames several files at once, so the
    order sees to it that a loader finds no weights without their config, and no mix of two models' parts.
    """
    for source in staged.values():
        with source.open("ab") as stream:
            os.fsync(stream.fileno())
    weights = [file for file in staged if _WEIGHTS.fullmatch(file.name)]
    indexes = [file for file in weights if file.suffix == ".json"]
    for file in staged:
        if file not in weights:
            staged[file].replace(file)
    for index in indexes:
        index.unlink(missing_ok=True)
    for file in sorted(weights, key=lambda file: file in indexes):
        staged[file].replace(file)
    for stale in set(_earlier_weights(staged)):
        stale.unlink()


def _earlier_weights(written: Collection[Path]) -> Iterator[Path]:
    """Files that hold the same model's weights in another number of parts, which a loader might prefer."""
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


def safetensors_header(specs: dict[str, Spec], metadata: dict[str, str]) -> bytes:
    """What comes before the tensors' bytes. safetensors' own writer needs every tensor in memory at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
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
