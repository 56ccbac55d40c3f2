"""Where built kernels are kept. Any number of ranks may fill it at once."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path


def file_for(identity: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The file that `identity` names. If it is missing, `make` writes it, and it appears whole or not at all."""
    path = _folder() / f"kernel_{hashlib.sha256(identity.encode()).hexdigest()[:32]}{suffix}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(draft := Path(scratch, path.name))
            draft.replace(path)
    return path


def _folder() -> Path:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "precisionwrap")
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):  # containers often have no home, or one that is read-only
        return _private_folder()
    return folder


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="precisionwrap-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
