"""Every form of record, as one of two things: a conversation, or raw text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recipes.data.config import Columns
from recipes.data.records.columns import columns_of
from recipes.data.records.turns import Message, is_target, read_turns
from recipes.data.records.values import BadRecord, as_list, as_text, from_json, is_blank, plain_name, show

_PREFERENCES = ({"chosen", "rejected"}, {"preferredoutput", "nonpreferredoutput"})


@dataclass(frozen=True)
class Example:
    """Raw `text`, or `messages` that end with an assistant's turn. With neither, it teaches nothing.

    Attributes:
        where: `FILE:LINE`.
        variables: More for the chat template to read, such as `enable_thinking`.
    """

    where: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str = ""
    variables: dict[str, Any] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not self.messages and not self.text

    def fingerprint(self) -> bytes:
        """All that it says. Checkpoints hold a hash of these, so the form must not change."""
        said: list[object] = [self.messages, self.tools, self.text]
        if self.variables:
            said.append(self.variables)
        return json.dumps(said, default=str).encode()


@dataclass(frozen=True)
class _Cells:
    """A record's values, by the part that each plays. A part that it lacks reads as empty."""

    record: Mapping[str, Any]
    names: dict[str, str]

    def value(self, part: str) -> Any:
        return self.record[self.names[part]] if part in self.names else None

    def text(self, part: str) -> str:
        return as_text(self.value(part), self.names.get(part, part))

    def turns(self, part: str) -> list[Message]:
        return read_turns(self.value(part), self.names[part])

    def holds_turns(self, part: str) -> bool:
        value = self.value(part)
        return isinstance(value, list) and not any(_lacks_role(item) for item in value)


def to_example(record: object, columns: Columns, where: str) -> Example:
    if not isinstance(record, Mapping):
        raise BadRecord(f'{show(record)} is not an example. Write {{"prompt": ..., "completion": ...}}.')
    try:
        cells = _Cells(record, columns_of(record, columns))
    except BadRecord:
        refuse_preferences(record)
        raise
    if "text" in cells.names:
        text = cells.text("text")
        return Example(where, text=text if text.strip() else "")

    _refuse_bad_reply(record)
    turns = _conversation(cells)
    if not turns or not is_target(turns[-1]):
        refuse_preferences(record)  # then the reply is in other columns
    while turns and not is_target(turns[-1]):
        turns.pop()
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
        return Example(where)
    return Example(where, turns, as_list(cells.value("tools"), "tools") or None, variables=_variables(cells))


def refuse_preferences(record: Mapping[str, Any]) -> None:
    """Refuse a record that compares or grades replies. These recipes can only imitate them."""
    filled = {plain_name(name) for name, value in record.items() if not is_blank(value)}
    if any(pair <= filled for pair in _PREFERENCES):
        raise BadRecord(
            "this is preference data, with a chosen and a rejected reply. Train on it with trl's DPOTrainer, "
            "or learn the chosen alone: dataset.columns.completion=chosen, or .messages=chosen for conversations."
        )
    if {"completions", "labels"} <= filled:
        raise BadRecord("this grades each step of a reply, for a reward model. Train on it with trl.")


def _refuse_bad_reply(record: Mapping[str, Any]) -> None:
    for name, value in record.items():
        if plain_name(name) in ("label", "ktotag") and plain_name(value) == "false":
            raise BadRecord(
                f'"{name}" is false, which marks a reply to avoid, and here it would be learnt. '
                "Train on such data with trl's KTOTrainer, or remove these rows (or the column, if it means "
                "something else)."
            )


def _conversation(cells: _Cells) -> list[Message]:
    turns = cells.turns("messages") if "messages" in cells.names else _prompt(cells) + _completion(cells)
    system = cells.text("system")
    if system.strip() and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, {"role": "system", "content": system})
    return turns


def _prompt(cells: _Cells) -> list[Message]:
    if cells.holds_turns("prompt"):
        return cells.turns("prompt")
    parts = [text for text in (cells.text("prompt"), cells.text("input")) if text.strip()]
    return [*_history(cells), {"role": "user", "content": "\n\n".join(parts)}]


def _completion(cells: _Cells) -> list[Message]:
    if cells.holds_turns("completion"):
        return cells.turns("completion")
    return [{"role": "assistant", "content": cells.text("completion")}]


def _history(cells: _Cells) -> list[Message]:
    """Alpaca's earlier turns, as [prompt, reply] pairs."""
    turns = []
    for pair in as_list(cells.value("history"), "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRecord(f'"history" holds {show(pair)}. Write [prompt, reply] pairs.')
        turns.append({"role": "user", "content": as_text(pair[0], "history")})
        turns.append({"role": "assistant", "content": as_text(pair[1], "history")})
    return turns


def _variables(cells: _Cells) -> dict[str, Any]:
    given = cells.value("chat_template_kwargs")
    variables = {} if is_blank(given) else from_json(given, "chat_template_kwargs")
    if not isinstance(variables, Mapping):
        raise BadRecord(f'"chat_template_kwargs" is {show(variables)}. It must be a JSON object.')
    return dict(variables)


def _lacks_role(item: object) -> bool:
    return not isinstance(item, Mapping) or not {"role", "from"} & set(map(plain_name, item))
