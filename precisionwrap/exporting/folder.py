"""An export's folder. Files are written under hidden names, and take their own only when all are whole."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from precisionwrap.errors import CheckpointError
from precisionwrap.internals.files import Draft, sync
from precisionwrap.ranks.group import Group

# A model's one file, one of its parts, or their index. The first group is the name that they share.
_WEIGHTS = re.compile(r"(\w+)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class ExportFolder:
    """All ranks make the same calls, and rank 0 alone touches the disk.

    A failure of the disk is held back until `commit`, because the other ranks are still gathering tensors with
    rank 0 and would be left waiting.
    """

    def __init__(self, path: Path, world: Group) -> None:
        self._path, self._writes = path, world.rank == 0
        self._drafts: dict[str, Draft] = {}
        self._failure: OSError | None = None

    def append(self, name: str, content: bytes | Tensor) -> None:
        """Add to the end of a file, which is new on the first call."""
        if not self._writes or self._failure:
            return
        block: Any = content
        if isinstance(content, Tensor):
            block = content.contiguous().cpu().view(torch.uint8).numpy()
        try:
            if name not in self._drafts:
                self._drafts[name] = self._begin(name)
            self._drafts[name].stream.write(block)
        except OSError as error:
            self._failure = error

    def commit(self) -> None:
        """Give the files their names."""
        try:
            if self._failure:
                raise self._failure
            for draft in self._drafts.values():
                draft.finish()
            _rename_in_order({draft.file: draft.hidden for draft in self._drafts.values()})
        except OSError as error:
            raise CheckpointError(
                f"{self._path} was not written: {error}. Free some space, or export to another disk, which "
                "must be able to rename a file."
            ) from None

    def discard(self) -> None:
        """Remove the files that have not been given their names."""
        for draft in self._drafts.values():
            draft.discard()

    def _begin(self, name: str) -> Draft:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise OSError(f"its file {name} would lie outside it")
        file = self._path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        return Draft(file)


def move_into_place(staged: dict[Path, Path]) -> None:
    """For a model's files that other code has written. `staged` has, for each, the file that holds its content."""
    for source in staged.values():
        with source.open("ab") as stream:
            sync(stream)
    _rename_in_order(staged)


def _rename_in_order(staged: dict[Path, Path]) -> None:
    """Give a model's files their names, and remove what is left of an earlier model's weights.

    No call renames several files at once, so the order sees to it that a loader finds no weights without their
    config, and no mix of two models' parts.
    """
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
