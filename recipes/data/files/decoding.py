"""Text files as people save them: in any usual encoding, with any line ending, gzipped or not."""

import codecs
import gzip
import io
import math
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import charset_normalizer

from recipes.errors import RecipeError, explained

MAX_RECORD = 16 * 2**20  # characters; a context of a million tokens is about a quarter of this

_SAMPLE_BYTES = 2**16
_WAY_OUT = "Save the file as UTF-8 text, or name its encoding, as in dataset.encoding=cp1250."
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# What another alphabet, or UTF-8, looks like when it is taken for Windows-1252.
_GARBLED = re.compile("[^\0-\x7f]{4}|Ã[\xa0-\xbf]|â€")

# Decoders work ahead of the line being read. A lone surrogate marks the place, so that its line is known.
codecs.register_error("recipes.mark", lambda error: ("\udfff", error.end))


@dataclass(frozen=True)
class TextFile:
    """A file and its encoding, which is `guessed` if neither the user nor the bytes make it certain."""

    path: str
    encoding: str
    guessed: bool = False

    def lines(self, limit: int = MAX_RECORD) -> Iterator[str]:
        """Each line, ending in a bare newline but perhaps the last."""
        with self._text() as text:
            for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise too_long(f"{self.path}:{number}", limit)
                if fault := self._fault(line):
                    raise RecipeError(f"{self.path}:{number}: this line {fault}. {_WAY_OUT}")
                yield line.removeprefix("\ufeff")  # files that were joined bring a mark each

    def opening(self) -> str:
        """The first characters past any white space, to tell the format by."""
        with self._text() as text:
            return text.read(4096).removeprefix("\ufeff").lstrip()

    def warn_if_guessed(self) -> None:
        """Quote a word from which the user can tell whether the guess is right."""
        if not self.guessed:
            return
        for number, line in enumerate(self.lines(), 1):
            if word := re.search("[!-~]{0,20}[^\0-\x7f]{1,20}[!-~]{0,20}", line):
                name = "Windows-1252" if self.encoding == "cp1252" else "UTF-16"
                warnings.warn(
                    f"{self.path}:{number}: the file is not UTF-8, and is read as {name}. "
                    f"Does {word[0]!r} look wrong? {_WAY_OUT}",
                    stacklevel=1,
                )
                return

    def _fault(self, line: str) -> str | None:
        if found := _NOT_TEXT.search(line):
            if found[0] == "\0":
                return "holds a NUL byte"
            return f"is not {codecs.lookup(self.encoding).name.upper()}"
        if self.guessed and self.encoding == "cp1252" and _GARBLED.search(line):
            return "is not UTF-8 throughout the file, nor does it read as Windows-1252"
        return None

    @contextmanager
    def _text(self) -> Iterator[IO[str]]:
        with (
            _opened(self.path) as raw,
            explained(f"{self.path}:1: it is not {self.encoding}", _WAY_OUT, UnicodeError),
        ):
            yield io.TextIOWrapper(raw, self.encoding, errors="recipes.mark")


def open_text(path: str, encoding: str | None = None) -> TextFile:
    """The file in the encoding given, or else in the one that a sample of it fits."""
    if encoding is not None:
        return TextFile(path, encoding)
    sample = _sample(path)
    # Almost any bytes are valid UTF-16, but real text in it has zeros. Without `cp_isolation`, small
    # files are often taken for a rare code page.
    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in sample else ["cp1252"]
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=["utf_8", "utf_16", "utf_32", *unmarked], threshold=math.inf
    )
    best = matches.best()
    # The ranking is by how natural the text looks, and can put Russian in UTF-8 below its garbled twin.
    is_utf8 = b"\0" not in sample and any("utf_8" in match.could_be_from_charset for match in matches)
    if is_utf8 or best is None:
        return TextFile(path, "utf_8")
    return TextFile(path, best.encoding, guessed=best.encoding in unmarked)


def too_long(where: str, limit: int = MAX_RECORD) -> RecipeError:
    return RecipeError(f"{where}: this is over {limit:,} characters long. Put one example on each line.")


def _sample(path: str) -> bytes:
    """The first block that is more than plain ASCII, since a file's one accent may come late."""
    with _opened(path) as raw:
        block = b""
        while block.isascii() and b"\0" not in block:
            block = raw.read(_SAMPLE_BYTES)
            if not block:
                return b""
        # Read on to the end of a character, in steps that suit UTF-8, UTF-16 and UTF-32 alike.
        sample = bytearray(block)
        while sample[-1] not in b"\0\n\r " and len(sample) < MAX_RECORD and (more := raw.read(4)):
            sample += more
        return bytes(sample)


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    with (
        explained(f"{path}: it cannot be read", "Check the file.", OSError, EOFError, zlib.error),
        gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file,
    ):
        yield file  # type: ignore[misc]
