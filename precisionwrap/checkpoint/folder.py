"""A checkpoint's folder: how it is published in one step, and how it is proved whole before it is read.

    manifest.json             names the current data folder. Without it, the folder is no checkpoint.
    data-XXXXXXXX/            is written in place, and never moved.
    .data-XXXXXXXX.partial    a mark: that data folder is being written or deleted, unless it is the current one.

A save ends by writing its manifest into its mark, and renaming that to manifest.json. A removal begins with the
opposite rename. So wherever either is killed, each data folder is current and whole, or marked for the next save
to delete. That takes no lock, and no rename or fsync of a folder, which bucket mounts and Lustre may lack.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precisionwrap.checkpoint.checksums import Fingerprint, Fingerprints, read_fingerprint
from precisionwrap.errors import CheckpointError
from precisionwrap.internals.files import Draft, sync_folder, write_durably
from precisionwrap.ranks.group import Group

FORMAT = 3
MANIFEST = "manifest.json"
STATE_FILE = "state.pt"
_MARK = re.compile(r"\.(data-[0-9a-f]{8})\.partial")

Manifest = dict[str, Any]


class DamagedCheckpoint(CheckpointError):
    """A checkpoint that has lost or changed bytes since it was saved. An earlier one may be whole."""

    def __init__(self, problem: str, way_out: str = "Copy it again, or load an earlier checkpoint") -> None:
        super().__init__(problem, way_out)
        self.problem, self.way_out = problem, way_out

    def __str__(self) -> str:
        return f"{self.problem}. {self.way_out}."


def publish(path: Path, manifest: Manifest, write: Callable[[Path], Fingerprints], world: Group) -> None:
    """Have `write` fill a new data folder, and only then make it the checkpoint at `path`. Collective.

    On each rank, `write` returns the fingerprints of the files that this rank has written.
    """
    try:
        with contextlib.ExitStack() as stack:
            with world.together():
                if world.rank == 0:
                    path = path.expanduser().resolve()
                    _refuse_foreign(path)
                    stack.callback(_tidy, path, was_there=path.exists())
                    data = _begin(path)
            data = world.from_rank_0(data if world.rank == 0 else path)
            with world.together():
                if not _is_visible(data):
                    raise OSError(
                        f"rank {world.rank} cannot see it, and all ranks must share one file system"
                    )
            files = {name: entry for own in world.gather(write(data)) for name, entry in own.items()}
            with world.together():
                if world.rank == 0:
                    _commit(data, {"format": FORMAT, "data": data.name, "files": files, **manifest})
    except OSError as error:
        raise CheckpointError(
            f"{path} was not saved: {error}. Earlier checkpoints are whole. Free some space, or save to "
            "another disk, which must be able to rename a file."
        ) from None


def remove(path: Path) -> None:
    """Delete a checkpoint, or an unfinished one. Whatever else is in its folder stays, and then so does that."""
    if is_checkpoint(path):
        (path / MANIFEST).replace(_mark_of(path / _current_data(path)))
        sync_folder(path)
    if is_unfinished(path):
        _delete_marked(path)
        with contextlib.suppress(OSError):
            path.rmdir()


def is_checkpoint(path: Path) -> bool:
    """Whether the folder's manifest is one of ours. Its data may still be damaged."""
    try:
        return {"format", "data", "files", "crc32"} <= json.loads((path / MANIFEST).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def is_unfinished(path: Path) -> bool:
    """Whether the folder is what a first save or a removal leaves while it runs, or when it is killed.

    A checkpoint that has lost its manifest has no mark. That one is damaged, and not ours to delete.
    """
    if not path.is_dir():
        return False
    names = os.listdir(path)
    return MANIFEST not in names and (not names or any(map(_MARK.fullmatch, names)))


def _refuse_foreign(path: Path) -> None:
    if path.exists() and not is_checkpoint(path) and not is_unfinished(path):
        raise CheckpointError(f"{path} exists and is not a checkpoint. Save to a new or empty folder.")


def _begin(path: Path) -> Path:
    """Make a new data folder, with its mark.

    They are numbered, so first saves have the same file names, and one that is uploaded replaces the one before.
    """
    path.mkdir(parents=True, exist_ok=True)
    _delete_marked(path)  # left by a save that was killed
    current = _current_data(path)
    numbers = itertools.count(int(current.removeprefix("data-"), 16) + 1 if current else 0)
    data = next(free for free in (path / f"data-{n % 2**32:08x}" for n in numbers) if not free.exists())
    write_durably(_mark_of(data), b"")
    data.mkdir()
    return data


def _is_visible(data: Path) -> bool:
    """An NFS client remembers that a name was missing, until it reads the folder that now has it."""
    for folder in reversed(data.parents):
        if data.is_dir():
            break
        with contextlib.suppress(OSError):
            os.listdir(folder)
    return data.is_dir()


def _commit(data: Path, manifest: Manifest) -> None:
    path = data.parent
    draft = Draft(path / MANIFEST, hidden=_mark_of(data))  # If this fails, the mark must stay.
    with draft.stream:
        draft.stream.write(json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode())
        draft.finish()
    if earlier := _current_data(path):
        write_durably(_mark_of(path / earlier), b"")
    sync_folder(data)
    draft.publish()
    sync_folder(path)
    sync_folder(path.parent)


def _tidy(path: Path, was_there: bool) -> None:
    """After a save, delete the data that it has replaced, or its own if it failed. What stays is still marked."""
    with contextlib.suppress(OSError):
        _delete_marked(path)
        # A folder that was there may be the working directory, or a mount.
        if not was_there and is_unfinished(path):
            path.rmdir()


def _delete_marked(path: Path) -> None:
    current = _current_data(path)
    for name in os.listdir(path):
        if match := _MARK.fullmatch(name):
            if match[1] != current:
                # A bucket's folder may vanish with its last file, and a save may not have made it yet.
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(path / match[1])
            (path / name).unlink()


def _mark_of(data: Path) -> Path:
    return data.with_name(f".{data.name}.partial")


def _current_data(path: Path) -> str:
    """The name of the data folder that the manifest names. Empty if there is no manifest."""
    try:
        return str(json.loads((path / MANIFEST).read_bytes())["data"])
    except FileNotFoundError:
        return ""


def verify(path: Path, world: Group) -> tuple[Manifest, Path]:
    """The manifest and the data folder, once the ranks between them have checked every byte. Collective."""
    with world.together():
        path = path.expanduser()
        manifest = _read_manifest(path)
        data = path / manifest["data"]
        for name, expected in sorted(manifest["files"].items())[world.rank :: world.size]:
            if problem := _damage(data / name, expected):
                raise DamagedCheckpoint(f"{data / name} {problem}")
    return manifest, data


def verify_state_file(path: Path) -> Path:
    """The data folder, once its state file alone has been checked."""
    manifest = _read_manifest(path)
    data = path / manifest["data"]
    if problem := _damage(data / STATE_FILE, manifest["files"][STATE_FILE]):
        raise DamagedCheckpoint(f"{data / STATE_FILE} {problem}")
    return data


def _read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    try:
        content = file.read_bytes()
    except OSError as error:
        if any(path.glob(".data-*.partial")) and isinstance(error, FileNotFoundError):
            raise DamagedCheckpoint(
                f"{path} is not a checkpoint, since its save did not finish", "Load an earlier one"
            ) from None
        inside = sorted(found.parent for found in path.glob(f"*/{MANIFEST}"))
        way_out = (
            f"Name one in it, such as {inside[-1]}" if inside else "Name a folder that save_checkpoint wrote"
        )
        problem = f"{path} is not a checkpoint ({MANIFEST}: {error.strerror})"
        if isinstance(error, FileNotFoundError):
            raise DamagedCheckpoint(problem, way_out) from None
        raise CheckpointError(f"{problem}. {way_out}.") from None
    try:
        manifest = json.loads(content)
        is_newer, is_whole = manifest["format"] > FORMAT, manifest.pop("crc32", None) == _checksum(manifest)
    except (ValueError, KeyError, TypeError):
        is_newer = is_whole = False
    if is_newer:
        raise CheckpointError(
            f"{path} has format {manifest['format']}, which is newer than the {FORMAT} that this version "
            "reads. Upgrade precisionwrap."
        )
    if not is_whole:
        raise DamagedCheckpoint(f"{file} is corrupted")
    return manifest


def _damage(file: Path, expected: Fingerprint) -> str | None:
    try:
        found = read_fingerprint(file)
    except FileNotFoundError:
        return "is missing"
    except OSError as error:  # The fault may be the disk's or a permission's, and pass.
        raise CheckpointError(
            f"{file} cannot be read ({error.strerror}). Check the disk and its permissions."
        ) from None
    if found["bytes"] < expected["bytes"]:
        return f"is truncated: {found['bytes']:,} of {expected['bytes']:,} bytes"
    return None if found == expected else "is corrupted: its checksum differs"


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
