"""What a run needs of its disk, tried before the first step: to append to a file, rename one and delete one.

It needs no lock, and no rename or fsync of a folder.
"""

import secrets
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import torch

from precisionwrap import CheckpointError
from precisionwrap.checkpoint import folder as checkpoint_folder
from precisionwrap.checkpoint import tensors
from precisionwrap.tools import Group, write_durably
from recipes.errors import RecipeError, explained, writing


def try_files(folder: Path) -> None:
    """Make the folder, and do to a file in it all that a run does to one."""
    # Another job may be trying the same folder, since this comes before the lock.
    first, second = (folder / f".trial-{secrets.token_hex(4)}" for _ in range(2))
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for file in (first, second):
                write_durably(file, b"trial")
        with _trying("append to a file", folder), first.open("ab") as stream:
            stream.write(b"more")
        with _trying("rename a file", folder):
            first.replace(second)
        with _trying("delete a file", folder):
            second.unlink()
    finally:
        for file in (first, second):
            with suppress(OSError):
                file.unlink()


def _trying(action: str, folder: Path) -> AbstractContextManager[None]:
    way_out = "Put output_dir on a disk that can, and copy the results from there."
    return explained(f"The disk of {folder} cannot {action}", way_out, OSError)


def try_a_save(folder: Path, world: Group) -> None:
    """Save one number from each rank as a checkpoint, check it, and remove it. Collective."""
    path = world.from_rank_0(folder) / ".trial-save"
    pieces = {"ranks": tensors.FlatRange(torch.ones(1), torch.Size([world.size]), world.rank)}
    try:
        checkpoint_folder.publish(path, {}, lambda data: tensors.write(data, pieces, world), world)
        checkpoint_folder.verify(path, world)
    except CheckpointError as error:
        raise RecipeError(
            f"A trial save failed, so the run does not start. Give an output_dir that every node can write to. {error}"
        ) from error
    with world.together():
        if world.rank == 0:
            with writing(folder):
                checkpoint_folder.remove(path)


def move(source: Path, target: Path) -> None:
    """Rename a folder, file by file."""
    if source.is_symlink() or not source.is_dir():
        source.rename(target)
        return
    target.mkdir()
    for entry in sorted(source.iterdir()):
        move(entry, target / entry.name)
    with suppress(FileNotFoundError):  # A bucket's folder may vanish with its last file.
        source.rmdir()
