"""Every form of record, as one of two things: a conversation, or raw text."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from precisionwrap.errors import some
from recipes.config import Columns

Message = dict[str, Any]

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "completion": ("completion", "answer", "output", "response"),
    "text": ("text",),
    "input": ("input", "context"),
    "system": ("system", "systemprompt"),
    "history": ("history",),
    "tools": ("tools",),
}
_FORMS = {
    "messages": ("system", "tools"),
    "prompt": ("completion", "input", "system", "history", "tools"),
    "text": (),
}
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "tool": ("tool", "observation"),
}
_OVERRIDE = "Name yours, as in dataset.columns.prompt=NAME dataset.columns.completion=NAME."
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class BadRecord(ValueError):
    """What is wrong with a record. Its reader adds the place. `known` counts the familiar columns."""

    def __init__(self, cause: str, known: int = 0) -> None:
        super().__init__(cause)
        self.known = known


@dataclass(frozen=True)
class Example:
    """Raw `text`, or `messages` that end with an assistant's turn. With neither, it teaches nothing."""

    where: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str = ""


def to_example(record: object, columns: Columns, where: str) -> Example:
    if not isinstance(record, Mapping):
        raise BadRecord(f'{_show(record)} is not an example. Write {{"prompt": ..., "completion": ...}}.')
    names = find_columns(tuple(record), columns)
    cell = {part: record[name] for part, name in names.items()}
    text = functools.partial(_text_of, cell, names)
    if "text" in cell:
        return Example(where, text=text("text") if text("text").strip() else "")
    if "messages" in cell:
        turns = _turns(cell["messages"], names["messages"])
    elif isinstance(cell["prompt"], list):
        turns = _turns(cell["prompt"], names["prompt"]) + _reply(cell, names)
    else:
        prompt = "\n\n".join(part for part in (text("prompt"), text("input")) if part.strip())
        turns = [*_history(cell, names), {"role": "user", "content": prompt}, *_reply(cell, names)]
    if text("system").strip() and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, {"role": "system", "content": text("system")})
    while turns and not is_target(turns[-1]):
        turns.pop()
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
        return Example(where)
    return Example(where, turns, _items(cell.get("tools"), "tools") or None)


def is_target(turn: Message) -> bool:
    """Whether the loss covers this turn. Chat exports mark one to pass over with a weight of 0."""
    spoke = turn["content"].strip() or turn.get("tool_calls")
    return turn["role"] == "assistant" and bool(spoke) and turn.get("weight") != 0


@functools.lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], columns: Columns) -> dict[str, str]:
    """The column that plays each part. Case, spaces and underscores in names do not count."""
    listed = some((_show(name) for name in names if name), 12) or "none"
    given = {part: _plain(name) for part, name in dataclasses.asdict(columns).items() if name is not None}
    free = [name for name in names if _plain(name) not in given.values()]
    found = {part: [n for n in free if _plain(n) in usual] for part, usual in _USUAL_NAMES.items()}
    found |= {part: [n for n in names if _plain(n) == wanted] for part, wanted in given.items()}
    known = sum(map(len, found.values()))
    for part in given:
        if not found[part]:
            wanted = getattr(columns, part)
            raise BadRecord(f"dataset.columns.{part} is {wanted!r}, but the columns are {listed}.", known)
    if not found["prompt"]:
        found["prompt"], found["input"] = found["input"], []

    paired = found["prompt"] and found["completion"]
    if given:
        form = next((form for form in ("messages", "text") if form in given), "prompt")
    elif found["messages"]:
        form = "messages"
    else:
        # Beside half of a pair, a text column may as well be the other half.
        form = "text" if found["text"] and not (found["prompt"] or found["completion"]) else "prompt"
    if form == "prompt" and not paired:
        if found["prompt"] or found["completion"]:
            lacking = _USUAL_NAMES["completion" if found["prompt"] else "prompt"]
            raise BadRecord(f"there is no {' or '.join(lacking)} beside {listed}. {_OVERRIDE}", known)
        raise BadRecord(
            f"the columns are {listed}, and not messages, text, or a prompt and a completion. {_OVERRIDE}",
            known,
        )
    chosen = {part: found[part] for part in (form, *_FORMS[form]) if found[part]}
    for part, options in chosen.items():
        if len(options) > 1:
            way_out = f"Choose with dataset.columns.{part}=NAME" if hasattr(columns, part) else "Rename one"
            if len(set(map(_plain, options))) == 1:
                way_out = "Rename one"
            raise BadRecord(
                f"{' and '.join(map(_show, options))} could each be the {part}. {way_out}.", known
            )
    return {part: options[0] for part, options in chosen.items()}


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def _show(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 40 else text[:37] + "..."


def _text_of(cell: dict[str, Any], names: dict[str, str], part: str) -> str:
    return _text(cell.get(part), names.get(part, part))


def _text(value: object, name: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and _HALF_CHARACTER.search(value):
            raise BadRecord(f'"{name}" holds half of a \\u surrogate pair. Remove it.')
        return value.replace("\r\n", "\n")
    if value is None or value != value:  # pandas writes an empty cell as NaN
        return ""
    if isinstance(value, int | float):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if isinstance(value, list) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in value):
        return "".join(_text(part.get("text"), name) for part in value)
    raise BadRecord(f'"{name}" is {_show(value)}. It must be text.')


def _items(value: object, name: str) -> list[Any]:
    """A list, which a table holds as JSON in one cell."""
    if isinstance(value, str):
        try:
            value = json.loads(value.strip() or "[]", strict=False)
        except (ValueError, RecursionError):
            raise BadRecord(f'"{name}" is {_show(value)}. It must be a list, written as JSON.') from None
    if value is not None and not isinstance(value, list):
        raise BadRecord(f'"{name}" is {_show(value)}. It must be a list.')
    return value or []


def _turns(value: object, name: str) -> list[Message]:
    return [_turn(item, name) for item in _items(value, name)]


def _turn(item: object, name: str) -> Message:
    keys = {_plain(key): key for key in item} if isinstance(item, Mapping) else {}
    who, what = keys.get("role") or keys.get("from"), keys.get("content") or keys.get("value")
    if not isinstance(item, Mapping) or who is None or (what is None and "toolcalls" not in keys):
        raise BadRecord(f'"{name}" holds {_show(item)}. Write each turn as {{"role": ..., "content": ...}}.')
    role = next((role for role, usual in _ROLES.items() if _plain(item[who]) in usual), None)
    if role is None:
        raise BadRecord(f'"{name}" has the role {_show(item[who])}. Use one of {", ".join(_ROLES)}.')
    # Other keys, such as tool calls, are the chat template's business. Parquet fills absent ones with None.
    others = {key: value for key, value in item.items() if key not in (who, what) and value is not None}
    return others | {"role": role, "content": _text(item.get(what), name)}


def _reply(cell: dict[str, Any], names: dict[str, str]) -> list[Message]:
    reply = cell["completion"]
    if isinstance(reply, list) and all(isinstance(turn, Mapping) and "role" in turn for turn in reply):
        return _turns(reply, names["completion"])
    return [{"role": "assistant", "content": _text_of(cell, names, "completion")}]


def _history(cell: dict[str, Any], names: dict[str, str]) -> list[Message]:
    """Alpaca's earlier turns, as [prompt, reply] pairs."""
    turns = []
    for pair in _items(cell.get("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f'"{names["history"]}" holds {_show(pair)}. Write [prompt, reply] pairs.')
        for role, content in zip(("user", "assistant"), pair, strict=True):
            turns.append({"role": role, "content": _text(content, names["history"])})
    return turns
