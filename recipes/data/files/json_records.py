"""Records from JSON Lines and JSON arrays. The content says which it is, since names often mislead."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recipes.data.files.decoding import MAX_RECORD, TextFile, too_long
from recipes.data.records.values import MAX_NESTING, depth
from recipes.errors import RecipeError

MAX_DOCUMENT = 2**31  # characters; an array may stand on one line

_TOO_DEEP = f"this nests over {MAX_NESTING} deep. Is it an example?"
_NEXT_VALUE = re.compile(r"\s*(?=\S)")
_NEXT_ITEM = re.compile(r"[\s,]*(?=[^\s,\]])")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|examples|records|rows|train)"\s*:\s*(?=\[\s*\{)')


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record and record[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values. Remove one.')
        record.setdefault(key, value)
    return record


class Spelt(float):
    """A number that prints as the file spells it: an answer of 2.50 is not 2.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_float=Spelt, strict=False)


def read_json(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each record, with the line that it starts on."""
    start = file.opening()
    if re.match(r"\[|\{[ \t]*[\r\n]", start) or _WRAPPER.match(start):
        yield from _read_document("".join(file.lines(MAX_DOCUMENT)), file.path)
        return
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            with _located(file.path, number, number):
                record = _checked(_DECODER.decode(line.strip()))
            yield number, record


def _read_document(text: str, path: str) -> Iterator[tuple[int, Any]]:
    """An array of records, bare or under one key, or records of several lines that follow each other."""
    gap, end = _NEXT_VALUE, 0
    if text.lstrip().startswith("[") or _WRAPPER.match(text):
        # json tells no positions. So it checks the whole, keeping only each object's size, and then reads each item.
        with _located(path, 1, 1):
            outermost = json.loads(text, strict=False, object_pairs_hook=len)
        if isinstance(outermost, int) and outermost > 1:
            raise RecipeError(f"{path}:1: more follows the list of examples. Save that list alone.")
        gap, end = _NEXT_ITEM, text.index("[") + 1
    line, start = 1, 0
    while found := gap.match(text, end):
        line += text.count("\n", start, found.end())
        start = found.end()
        with _located(path, 1, line):
            record, end = _DECODER.raw_decode(text, start)
            _checked(record)
        if end - start > MAX_RECORD:
            raise too_long(f"{path}:{line}")
        yield line, record


def _checked(record: Any) -> Any:
    if depth(record) > MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return record


@contextmanager
def _located(path: str, first_line: int, record_line: int) -> Iterator[None]:
    """Give json's errors their place. The text that it decodes starts on `first_line`."""
    try:
        yield
    except json.JSONDecodeError as error:
        there = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        if error.msg == "Extra data":
            cause = "more follows the JSON value. Put one example on each line, or all in one array."
        elif there:
            place = f"column {error.colno}, which has {there!r}"
            cause = f"this is not valid JSON: {error.msg.removesuffix(' at')} at {place}."
        else:
            cause = f"this is not valid JSON: {error.msg} at the end of the line. Is it cut short?"
        raise RecipeError(f"{path}:{first_line + error.lineno - 1}: {cause}") from None
    except RecursionError:
        raise RecipeError(f"{path}:{record_line}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise RecipeError(f"{path}:{record_line}: {error}") from None
