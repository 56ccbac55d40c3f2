"""A checkpoint's folder: how it is published in one step, and how it is proved whole before it is read."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precisionwrap.base.world import World
from precisionwrap.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"

Manifest = dict[str, Any]


def publish(path: Path, manifest: Manifest, write: Callable[[Path], None], world: World) -> None:
    """Have `write` fill a data folder beside `path`, and only then make it the checkpoint. Collective."""
    path, token = world.gather((path.resolve(), secrets.token_hex(4)))[0]
    staging = path.with_name(f".{path.name}.partial")
    data = staging / f"data-{token}"
    try:
        with world.together():
            if world.rank == 0:
                _refuse_foreign(path)
                shutil.rmtree(staging, ignore_errors=True)  # left by a save that was killed
                data.mkdir(parents=True)
        with world.together():
            if not data.is_dir():
                raise OSError(f"rank {world.rank} cannot see it, and all ranks must share one file system")
        write(data)
        with world.together():
            names = sorted(os.listdir(data))
            mine = {name: _fingerprint(data / name) for name in names[world.rank :: world.size]}
        files = {name: entry for part in world.gather(mine) for name, entry in part.items()}
        with world.together():
            if world.rank == 0:
                _commit(path, data, {"format": FORMAT, "data": data.name, "files": files, **manifest})
    except OSError as error:
        raise CheckpointError(
            f"{path} was not saved: {error}. Earlier checkpoints are whole. Free some space, or save elsewhere."
        ) from None
    finally:
        if world.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


def _refuse_foreign(path: Path) -> None:
    if path.exists() and not (path / MANIFEST).is_file() and (path.is_file() or any(path.iterdir())):
        raise CheckpointError(f"{path} exists and is not a checkpoint. Save to a new or empty folder.")


def _commit(path: Path, data: Path, manifest: Manifest) -> None:
    staged = data.parent / MANIFEST
    write_durably(staged, json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1).encode())
    _sync_folder(data)
    if (path / MANIFEST).exists():
        # No call swaps two folders, but one swaps the manifest, and that says which data is current.
        data.rename(path / data.name)
        staged.replace(path / MANIFEST)
        _sync_folder(path)
        for old in path.glob("data-" + "[0-9a-f]" * 8):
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
        manifest = _read_manifest(path)
        data = path / manifest["data"]
        for name, expected in sorted(manifest["files"].items())[world.rank :: world.size]:
            if problem := _damage(data / name, expected):
                raise CheckpointError(
                    f"{data / name} {problem}. Copy it again, or load an earlier checkpoint."
                )
    return manifest, data


def _read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has format {manifest['format']}, which is newer than the {FORMAT} that this version "
                "reads. Upgrade precisionwrap."
            )
        if manifest.pop("crc32") == _checksum(manifest):
            return manifest
    except CheckpointError:
        raise
    except OSError as error:
        inside = sorted(found.parent for found in path.glob(f"*/{MANIFEST}"))
        way_out = (
            f"Name one in it, such as {inside[-1]}" if inside else "Name a folder that save_checkpoint wrote"
        )
        raise CheckpointError(
            f"{path} is not a checkpoint ({MANIFEST}: {error.strerror}). {way_out}."
        ) from None
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(f"{file} is corrupted. Copy it again, or load an earlier checkpoint.")


def _damage(file: Path, expected: dict[str, int]) -> str | None:
    try:
        found = _fingerprint(file)
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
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
