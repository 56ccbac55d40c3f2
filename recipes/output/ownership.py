"""One job at a time writes to an output folder, and a job that was killed keeps no later one out."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from precisionwrap.tools import write_durably
from recipes.errors import RecipeError, writing


class Ownership:
    """A job's hold on its folder, which has two parts.

    `flock` refuses a second job at once, and ends with the process, however that ends. But Lustre, NFS and
    bucket mounts may have none, or one that holds only within a node. Nothing there tells a live job from a
    killed one, so the later job wins: it writes its name into the folder, and the earlier one reads that name
    before it saves.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._name = folder, secrets.token_hex(8).encode()

    @contextmanager
    def held(self) -> Iterator[None]:
        with writing(self._folder):
            lock = (self._folder / ".lock").open("ab")
        with lock:
            if _is_locked_by_another(lock):
                raise RecipeError(
                    f"Another job writes to {self._folder}. Stop it, or give another output_dir."
                )
            with writing(self._folder):
                write_durably(self._folder / ".owner", self._name)
            yield

    def confirm(self) -> None:
        """Raise if a later job has taken the folder."""
        with suppress(OSError):  # A name that cannot be read is no reason to give up a save.
            if (self._folder / ".owner").read_bytes() != self._name:
                raise RecipeError(
                    f"A later job has taken over {self._folder}, so this one stops without saving. "
                    "Give each job an output_dir of its own."
                )


def _is_locked_by_another(file: IO[bytes]) -> bool:
    """Take the lock, if the disk has locks and this one is free."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # ENOSYS, ENOLCK and EOPNOTSUPP all say that it has none.
        return isinstance(error, BlockingIOError)
    return False
