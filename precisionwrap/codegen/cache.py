"""Where built kernels are kept. Any number of ranks may fill it at once."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def file_for(identity: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file that `identity` names. If it is missing or damaged, `make` writes it.

    Its name ends in a digest of its content. A power cut or a full disk can leave a file cut short, and to load
    such a library kills the process.
    """
    folder, stem = _folder(), f"kernel_{digest(identity.encode())}"
    for path in folder.glob(f"{stem}_*{suffix}"):
        with contextlib.suppress(OSError):
            if path.name == f"{stem}_{digest(path.read_bytes())}{suffix}":
                return path
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        make(draft := Path(scratch, stem + suffix))
        return draft.replace(folder / f"{stem}_{digest(draft.read_bytes())}{suffix}")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _folder() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "precisionwrap")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # containers often have no home, or one that is read-only
        return private_folder()
    return folder


@functools.cache
def private_folder() -> Path:
    """One that no other process uses. It is removed at exit."""
    folder = tempfile.mkdtemp(prefix="precisionwrap-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
