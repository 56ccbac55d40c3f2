"""Text files as people save them: in any usual encoding, with any line ending, gzipped or not."""

import codecs
import gzip
import io
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from recipes.errors import RecipeError, explained

MAX_RECORD = 16 * 2**20  # characters; a context of a million tokens is about a quarter of this

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Decoders work ahead of the line being read. A lone surrogate marks the place, so that its line is known.
codecs.register_error("recipes.mark", lambda error: ("\udfff", error.end))


def read_lines(path: str, *, legacy: bool = False, limit: int = MAX_RECORD) -> Iterator[str]:
    """The file's lines, each ending in a bare newline but perhaps the last.

    `legacy` admits Windows-1252, in which spreadsheets save.
    """
    with _opened(path) as raw:
        encoding = _encoding(raw.read(64))
        raw.seek(0)
        if legacy and encoding == "utf-8" and _is_western(raw, path):
            encoding = "cp1252"
        raw.seek(0)
        text = io.TextIOWrapper(raw, encoding, errors="recipes.mark")
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            if len(line) > limit:
                raise too_long(f"{path}:{number}", limit)
            if found := _NOT_TEXT.search(line):
                name = encoding.removesuffix("-sig").upper()
                cause = "holds a NUL byte" if found[0] == "\0" else f"is not {name}"
                raise RecipeError(f"{path}:{number}: this line {cause}. Save the file as UTF-8 text.")
            yield line.removeprefix("\ufeff")  # files that were joined bring a mark each


def opening(path: str) -> str:
    """The file's first characters past any white space, to tell its format by."""
    with _opened(path) as raw:
        start = raw.read(4096)
    return start.decode(_encoding(start[:64]), "replace").lstrip()


def too_long(where: str, limit: int = MAX_RECORD) -> RecipeError:
    return RecipeError(f"{where}: this is over {limit:,} characters long. Put one example on each line.")


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    with (
        explained(f"{path}: it cannot be read", "Check the file.", OSError, EOFError, zlib.error),
        gzip.open(path) if path.lower().endswith(".gz") else open(path, "rb") as file,
    ):
        yield file  # type: ignore[misc]


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_western(raw: IO[bytes], path: str) -> bool:
    """Whether bytes past ASCII come few at a time, as accents do, and none of them are UTF-8."""
    first = None
    for number, line in enumerate(iter(lambda: raw.readline(MAX_RECORD), b""), 1):
        if line.isascii():
            continue
        if not line.decode("utf-8", "ignore").isascii() or re.search(rb"[\x80-\xff]{4}|\0", line):
            return False
        if first is None and (found := re.search(rb"[!-~]{0,20}[\x80-\xff]+[!-~]{0,20}", line)):
            first = number, found[0].decode("cp1252", "replace")
    if first is not None:
        warnings.warn(
            f"{path}:{first[0]}: the file is not UTF-8, and is read as Windows-1252. "
            f"If {first[1]!r} looks wrong, save it as UTF-8.",
            stacklevel=1,
        )
    return first is not None
