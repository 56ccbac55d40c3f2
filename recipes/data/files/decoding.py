"""Text files as people save them: in Unicode or a named encoding, with any line ending, gzipped or not."""

import codecs
import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import charset_normalizer

from recipes.errors import RecipeError, explained

MAX_RECORD = 16 * 2**20  # characters; a context of a million tokens is about a quarter of this

_SAMPLE_BYTES = 2**16
_WAY_OUT = (
    "Save the file as UTF-8, or name its encoding, as in dataset.encoding=cp1252 for Western European Windows, "
    "which versions before 0.3 assumed, or cp1250 for Central European."
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Decoders work ahead of the line being read. A lone surrogate marks the place, so that its line is known.
codecs.register_error("recipes.mark", lambda error: ("\udfff", error.end))


@dataclass(frozen=True)
class TextFile:
    """A file and its encoding."""

    path: str
    encoding: str

    def lines(self, limit: int = MAX_RECORD) -> Iterator[str]:
        """Each line, ending in a bare newline but perhaps the last."""
        with self._text() as text:
            for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(f"{self.path}:{number}", limit)
                if found := _NOT_TEXT.search(line):
                    raise RecipeError(f"{self.path}:{number}: {self._fault(found[0])}")
                yield line.removeprefix("\ufeff")  # files that were joined bring a mark each

    def opening(self) -> str:
        """The first characters past any white space, to tell the format by."""
        with self._text() as text:
            return text.read(4096).removeprefix("\ufeff").lstrip()

    def _fault(self, character: str) -> str:
        if character == "\0":
            return "this line holds a NUL byte. Remove it, or name the file's encoding as dataset.encoding."
        return f"this line is not {codecs.lookup(self.encoding).name.upper()}. {_WAY_OUT}"

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with (
            _opened(self.path) as raw,
            explained(f"{self.path}:1: it is not {self.encoding}", _WAY_OUT, UnicodeError),
        ):
            yield io.TextIOWrapper(raw, self.encoding, errors="recipes.mark")


def open_text(path: str, encoding: str | None = None) -> TextFile:
    """The file in the encoding given, or else in Unicode. One legacy code page cannot be told from another."""
    sample = _sample(path)
    # Almost any bytes are valid UTF-16, but real text in it has a byte-order mark, or more zeros than a stray one.
    candidates = ["utf_8", "utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if sample.count(0) > 1 else [])]
    found = charset_normalizer.from_bytes(sample, cp_isolation=candidates, threshold=math.inf).best()
    if encoding is None:
        return TextFile(path, found.encoding if found else "utf_8")
    if found and not sample.isascii() and not codecs.lookup(encoding).name.startswith("utf"):
        raise RecipeError(
            f"{path}:1: this file is Unicode, which dataset.encoding={encoding} would garble. "
            "Leave that key out, and save all the files as UTF-8."
        )
    return TextFile(path, encoding)


def too_long(where: str, limit: int = MAX_RECORD) -> RecipeError:
    return RecipeError(f"{where}: this is over {limit:,} characters long. Put one example on each line.")


def _sample(path: str) -> bytes:
    with _opened(path) as raw:
        sample = bytearray(raw.read(_SAMPLE_BYTES))
        # Read on to the end of a character, in steps that suit UTF-8, UTF-16 and UTF-32 alike.
        while sample[-1:] not in b"\0\n\r " and len(sample) < MAX_RECORD and (more := raw.read(4)):
            sample += more
        return bytes(sample)


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    with (
        explained(f"{path}: it cannot be read", "Check the file.", OSError, EOFError, zlib.error),
        gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file,
    ):
        yield file  # type: ignore[misc]
