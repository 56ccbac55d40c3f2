"""A file's size and CRC-32, as the manifest records them."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from precisionwrap.internals.files import sync

Fingerprint = dict[str, int]  # "bytes" and "crc32"
Fingerprints = dict[str, Fingerprint]  # by file name


class SummingStream(io.RawIOBase):
    """Sums what passes through it, so that a save need not read its files back."""

    def __init__(self, target: IO[bytes]) -> None:
        super().__init__()
        self._target = target
        self.fingerprint: Fingerprint = {"bytes": 0, "crc32": 0}

    def writable(self) -> bool:
        return True

    def write(self, block: Any) -> int:
        count = self._target.write(block)  # a buffered file takes all of it, or raises
        _add(self.fingerprint, block, count)
        return count

    def tell(self) -> int:
        return self.fingerprint["bytes"]


@contextmanager
def summing(file: Path, written: Fingerprints) -> Iterator[SummingStream]:
    """Write a new file through to the disk, and enter it in `written`."""
    with file.open("wb") as target:
        stream = SummingStream(target)
        yield stream
        sync(target)
    written[file.name] = stream.fingerprint


def read_fingerprint(file: Path) -> Fingerprint:
    fingerprint = {"bytes": 0, "crc32": 0}
    with file.open("rb") as stream:
        while block := stream.read(1 << 22):
            _add(fingerprint, block, len(block))
    return fingerprint


def _add(fingerprint: Fingerprint, block: bytes, count: int) -> None:
    if count:  # zlib starts again when it is given an empty tensor's null pointer
        fingerprint["bytes"] += count
        fingerprint["crc32"] = zlib.crc32(block, fingerprint["crc32"])
