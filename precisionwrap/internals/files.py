"""Writing a file so that a failure, a kill or a power cut leaves either the old one or the whole new one.

That takes no lock, and no rename or fsync of a folder, which bucket mounts and Lustre may lack.
"""

import contextlib
import os
from pathlib import Path
from typing import IO


class Draft:
    """A file that is written under a hidden name, and takes its own only when it is whole."""

    def __init__(self, file: Path, hidden: Path | None = None) -> None:
        self.file = file
        self.hidden = hidden or file.with_name(f".{file.name}.partial")
        # It stays open until the end, because a bucket mount uploads the whole of a file at every close.
        self.stream = self.hidden.open("wb")

    def finish(self) -> None:
        """Put the content on the disk. Of several files, finish all before you publish any."""
        if not self.stream.closed:
            with self.stream:
                sync(self.stream)

    def publish(self) -> None:
        self.finish()
        self.hidden.replace(self.file)

    def discard(self) -> None:
        """Remove it, unless it has been published."""
        with contextlib.suppress(OSError):
            self.stream.close()
        with contextlib.suppress(OSError):
            self.hidden.unlink()


def write_atomically(file: Path, content: bytes) -> None:
    """Make or replace a file in one step."""
    draft = Draft(file)
    try:
        draft.stream.write(content)
        draft.publish()
    except BaseException:
        draft.discard()
        raise


def write_durably(file: Path, content: bytes) -> None:
    """Write in place, for a file that nothing reads until another says that it is whole."""
    with file.open("wb") as stream:
        stream.write(content)
        sync(stream)


def sync(stream: IO[bytes]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in it outlast a power cut. Disks that cannot do that refuse with all kinds of errors."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
