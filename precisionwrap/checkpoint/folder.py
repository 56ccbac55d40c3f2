"""A checkpoint's folder: how it is published in one step, and how it is proved whole before it is read."""

import contextlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precisionwrap.base.world import World
from precisionwrap.errors import CheckpointError

FORMAT = 3
MANIFEST = "manifest.json"
STATE_FILE = "state.pt"
_STAGING_INSIDE = ".checkpoint.partial"

Manifest = dict[str, Any]


class DamagedCheckpoint(CheckpointError):
    """A checkpoint that has lost or changed bytes since it was saved. An earlier one may be whole."""

    def __init__(self, problem: str, way_out: str = "Copy it again, or load an earlier checkpoint") -> None:
        super().__init__(problem, way_out)
        self.problem, self.way_out = problem, way_out

    def __str__(self) -> str:
        return f"{self.problem}. {self.way_out}."


def publish(path: Path, manifest: Manifest, write: Callable[[Path], None], world: World) -> None:
    """Have `write` fill a hidden data folder, and only then make it the checkpoint at `path`. Collective."""
    staging = None
    try:
        with world.together():
            if world.rank == 0:
                path = path.expanduser().resolve()
                _refuse_foreign(path)
                # A folder that exists may be the working directory or a mount, so it is never replaced.
                staging = path / _STAGING_INSIDE if path.exists() else _hidden_sibling(path)
                shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
                data = staging / f"data-{secrets.token_hex(4)}"
                data.mkdir(parents=True)
        data = world.from_rank_0(data if world.rank == 0 else path)
        with world.together():
            if not data.is_dir():
                raise OSError(f"rank {world.rank} cannot see it, and all ranks must share one file system")
        write(data)
        files = _fingerprint_together(data, world)
        with world.together():
            if world.rank == 0:
                _commit(path, data, {"format": FORMAT, "data": data.name, "files": files, **manifest})
    except OSError as error:
        raise CheckpointError(
            f"{path} was not saved: {error}. Earlier checkpoints are whole. Free some space, or save elsewhere."
        ) from None
    finally:
        if staging is not None:
            shutil.rmtree(staging, ignore_errors=True)


def remove(path: Path) -> None:
    """Delete a checkpoint. Whatever else has been put in its folder stays, and then so does the folder."""
    if not is_checkpoint(path):
        return
    # Moved away first, so that a kill leaves no half of one under the checkpoint's name.
    trash = _hidden_sibling(path)
    shutil.rmtree(trash, ignore_errors=True)
    trash.mkdir()
    for own in [path / MANIFEST, *filter(_is_data_folder, path.iterdir())]:
        own.rename(trash / own.name)
    with contextlib.suppress(OSError):
        path.rmdir()
    shutil.rmtree(trash)


def is_checkpoint(path: Path) -> bool:
    """Whether the folder's manifest is one of ours. Its data may still be damaged."""
    try:
        return {"format", "data", "files", "crc32"} <= json.loads((path / MANIFEST).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _is_data_folder(path: Path) -> bool:
    """A name such as data-20240115 is not proof, so look inside."""
    if not re.fullmatch(r"data-[0-9a-f]{8}", path.name) or not path.is_dir():
        return False
    names = set(os.listdir(path))
    others = {name for name in names if not re.fullmatch(r"__\d+_\d+\.distcp", name)}
    return others != names and others <= {".metadata", STATE_FILE}


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _refuse_foreign(path: Path) -> None:
    if not path.exists() or is_checkpoint(path):
        return
    if path.is_dir() and all(
        entry.name == _STAGING_INSIDE or _is_data_folder(entry) for entry in path.iterdir()
    ):
        return  # It is empty, but for what a killed save has left.
    raise CheckpointError(f"{path} exists and is not a checkpoint. Save to a new or empty folder.")


def _fingerprint_together(data: Path, world: World) -> dict[str, dict[str, int]]:
    """Each rank takes a share of the files. Only rank 0 lists them, since nodes may cache a folder's listing."""
    with world.together():
        names = sorted(os.listdir(data)) if world.rank == 0 else []
    names = world.from_rank_0(names)
    with world.together():
        mine = {name: _fingerprint(data / name) for name in names[world.rank :: world.size]}
    return {name: entry for part in world.gather(mine) for name, entry in part.items()}


def _commit(path: Path, data: Path, manifest: Manifest) -> None:
    staged = data.parent / MANIFEST
    write_durably(staged, json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode())
    _sync_folder(data)
    if path.exists():
        # No call swaps two folders, but one swaps the manifest, and that says which data is current.
        data.rename(path / data.name)
        staged.replace(path / MANIFEST)
        _sync_folder(path)
        for old in filter(_is_data_folder, path.iterdir()):
            if old.name != data.name:
                shutil.rmtree(old, ignore_errors=True)
    else:
        _sync_folder(data.parent)
        data.parent.replace(path)
        _sync_folder(path.parent)


def write_durably(file: Path, content: bytes) -> None:
    with file.open("wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def verify(path: Path, world: World) -> tuple[Manifest, Path]:
    """The manifest and the data folder, once the ranks between them have checked every byte. Collective."""
    with world.together():
        path = path.expanduser()
        manifest = _read_manifest(path)
        data = path / manifest["data"]
        for name, expected in sorted(manifest["files"].items())[world.rank :: world.size]:
            if problem := _damage(data / name, expected):
                raise DamagedCheckpoint(f"{data / name} {problem}")
    return manifest, data


def _read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    try:
        content = file.read_bytes()
    except OSError as error:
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


def _damage(file: Path, expected: dict[str, int]) -> str | None:
    try:
        found = _fingerprint(file)
    except FileNotFoundError:
        return "is missing"
    except OSError as error:  # The fault may be the disk's or a permission's, and pass.
        raise CheckpointError(
            f"{file} cannot be read ({error.strerror}). Check the disk and its permissions."
        ) from None
    if found["bytes"] < expected["bytes"]:
        return f"is truncated: {found['bytes']:,} of {expected['bytes']:,} bytes"
    return None if found == expected else "is corrupted: its checksum differs"


def _fingerprint(file: Path) -> dict[str, int]:
    size = crc = 0
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": crc}


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
