"""Records from JSON Lines and JSON arrays. The content says which it is, since names often mislead."""

import json
import re
from collections.abc import Iterator
from typing import Any

from recipes.data.files.decoding import MAX_RECORD, TextFile, too_long
from recipes.data.records.values import MAX_NESTING, depth
from recipes.errors import RecipeError

MAX_DOCUMENT = 2**31  # characters; an array may stand on one line

_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|examples|records|rows|train)"\s*:\s*(?=\[\s*\{)')


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise ValueError(f'"{key}" is given twice, with different values')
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
    path, start = file.path, file.opening()
    if re.match(r"\[|\{[ \t]*[\r\n]", start) or _WRAPPER.match(start):
        yield from _Document("".join(file.lines(MAX_DOCUMENT)), path).records()
        return
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            yield number, parse_json(line, path, number)


def parse_json(text: str, path: str, line: int) -> Any:
    """The one value that `text` holds."""
    document = _Document(text.strip(), path, line)
    _, value = document.value()
    if document.peek():
        raise document.error("more follows the JSON value. Put one example on each line.")
    return value


class _Document:
    """A cursor over JSON text. It steps through the outer array itself, to know each record's line."""

    def __init__(self, text: str, path: str, line: int = 1) -> None:
        self.text, self.path, self.line, self.at = text, path, line, 0

    def records(self) -> Iterator[tuple[int, Any]]:
        if wrapper := _WRAPPER.match(self.text):
            self._move(wrapper.end())
            yield from self._array()
            if not self._take("}"):
                raise self.error("more follows the list of examples. Save that list alone.")
        while self.peek():
            yield from self._array() if self.peek() == "[" else [self.value()]

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        while not self._take("]"):
            yield self.value()
            if not self._take(",") and self.peek() != "]":
                raise self.error("this is not valid JSON: expected a comma or ]. Is the file cut short?")

    def value(self) -> tuple[int, Any]:
        self.peek()
        line, start = self.line, self.at
        deep = self.error(f"this nests over {MAX_NESTING} deep. Is it an example?")
        try:
            value, end = _DECODER.raw_decode(self.text, start)
        except json.JSONDecodeError as error:
            self._move(error.pos)
            cause = error.msg.removesuffix(" at")
            there = self.text[error.pos : error.pos + 20].partition("\n")[0]
            place = f"column {error.colno}, which has {there!r}" if there else "the end of the line"
            raise self.error(f"this is not valid JSON: {cause} at {place}.") from None
        except RecursionError:
            raise deep from None
        except ValueError as error:
            raise self.error(f"{error}.") from None
        if end - start > MAX_RECORD:
            raise too_long(f"{self.path}:{line}")
        if depth(value) > MAX_NESTING:
            raise deep
        self._move(end)
        return line, value

    def peek(self) -> str:
        self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
        return self.text[self.at : self.at + 1]

    def error(self, cause: str) -> RecipeError:
        return RecipeError(f"{self.path}:{self.line}: {cause}")

    def _take(self, mark: str) -> bool:
        found = self.peek() == mark
        self.at += found
        return found

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to
