"""The values in a record, read as text or as lists."""

import json
import re
from collections.abc import Mapping
from typing import Any

MAX_NESTING = 64

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


class BadRecord(ValueError):
    """What is wrong with a record. Its reader adds the place. `known` counts the familiar columns."""

    def __init__(self, cause: str, known: int = 0) -> None:
        super().__init__(cause)
        self.known = known


def plain_name(name: object) -> str:
    """A name without its case, spaces, underscores and hyphens."""
    return "".join(str(name).split()).replace("_", "").replace("-", "").casefold()


def show(value: object) -> str:
    """A value as a message quotes it."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def is_null(value: object) -> bool:
    return value is None or value != value  # pandas writes an empty cell as NaN


def is_blank(value: object) -> bool:
    return is_null(value) or value == [] or (isinstance(value, str) and not value.strip())


def as_text(value: object, name: str) -> str:
    """A string, a number, or a list of parts that are all text."""
    if isinstance(value, str):
        if not value.isascii() and _HALF_CHARACTER.search(value):
            raise BadRecord(f'"{name}" holds half of a \\u surrogate pair. Remove it.')
        return value.replace("\r\n", "\n")
    if is_null(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(map(is_part, value)):
        return "".join(_text_part(part, name) for part in value)
    raise BadRecord(f'"{name}" is {show(value)}. It must be text.')


def is_part(value: object) -> bool:
    """Whether this is one part of a turn's content, such as {"type": "text", "text": "Hello"}."""
    return isinstance(value, Mapping) and isinstance(value.get("type"), str)


def part_value(part: Mapping[str, Any], name: str) -> Any:
    """What a part holds. OpenAI and transformers name the key after the type, and LLaMA-Factory does not."""
    for key in (part["type"], "text", "value", "content"):
        if key in part:
            return part[key]
    raise BadRecord(f'"{name}" holds {show(part)}. Write {{"type": "text", "text": ...}}.')


def _text_part(part: Mapping[str, Any], name: str) -> str:
    if part["type"] not in _TEXT_PARTS:
        raise BadRecord(
            f'"{name}" has a part of type {show(part["type"])}. It must be text: remove the part, '
            'or write a tool call under "tool_calls", and its result as a turn of the role "tool".'
        )
    return as_text(part_value(part, name), name)


def as_list(value: object, name: str) -> list[Any]:
    """A list, which a table holds as JSON in one cell."""
    if is_blank(value):
        return []
    value = from_json(value, name)
    if value is not None and not isinstance(value, list):
        raise BadRecord(f'"{name}" is {show(value)}. It must be a list.')
    return value or []


def from_json(value: object, name: str) -> Any:
    """What a string holds as JSON. Any other value is already what it stands for."""
    if not isinstance(value, str):
        return value
    too_deep = BadRecord(f'"{name}" nests over {MAX_NESTING} deep. Is it an example?')
    try:
        parsed = json.loads(value, strict=False)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise BadRecord(f'"{name}" is {show(value)}. It must be written as JSON.') from None
    if depth(parsed) > MAX_NESTING:
        raise too_deep
    return parsed


def depth(value: Any) -> int:
    """How many lists and objects stand inside each other, at most."""
    levels, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        levels += 1
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return levels
