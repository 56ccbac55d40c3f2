"""Every form of record, as one of two things: a conversation, or raw text."""

import json
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from recipes.data.config import DatasetConfig
from recipes.data.records.columns import MAIN_PARTS, Parts, columns_of, is_ignored
from recipes.data.records.turns import Message, is_passed_over, is_target, read_turns
from recipes.data.records.unused import check_unused, ignoring
from recipes.data.records.values import BadRecord, as_list, as_text, from_json, is_blank, plain_name, show

PASSED_OVER = "with a reply that is marked as context, and is not learnt"

_PREFERENCES = (
    {"chosen", "rejected"},
    {"chosenmessages", "rejectedmessages"},
    {"preferredoutput", "nonpreferredoutput"},
)
_SPELT_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_SPELT_ROLE = re.compile(r"""["']role["']\s*:\s*["'](\w+)""")


@dataclass(frozen=True)
class Example:
    """Raw `text`, or `messages` that end with an assistant's turn. With neither, it teaches nothing.

    Attributes:
        where: `FILE:LINE`.
        variables: More for the chat template to read, such as `enable_thinking`.
        parts: The record's columns that it was made from.
        unused: Those that are filled, and say nothing about what to learn.
        notes: What the run's report should count it under.
    """

    where: str
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] | None = None
    text: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    parts: Parts = field(default_factory=dict)
    unused: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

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
    parts: Parts
    config: DatasetConfig

    def name(self, part: str) -> str:
        return self.parts[part][0]

    def value(self, part: str) -> Any:
        return self.record[self.name(part)] if part in self.parts else None

    def text(self, *parts: str) -> str:
        """All the columns of these parts, with a blank line between them."""
        names = [name for part in parts for name in self.parts.get(part, ())]
        texts = [_column_text(self.record[name], name, is_joined=len(names) > 1) for name in names]
        return "\n\n".join(text for text in texts if text.strip()) if len(texts) > 1 else "".join(texts)

    def turns(self, part: str) -> list[Message]:
        read_marks = "unread_marks" not in self.config.allow
        return read_turns(self.value(part), self.name(part), read_marks, is_prompt=part == "prompt")

    def holds_turns(self, part: str) -> bool:
        value = self.value(part)
        is_alone = len(self.parts.get(part, ())) == 1
        if is_alone and isinstance(value, str):
            # A table spells lists out. But a task may be about a conversation, so both halves must look the part.
            return _first_role(self.value("completion")) == "assistant" and bool(
                _first_role(self.value("prompt"))
            )
        return is_alone and isinstance(value, list) and not any(_lacks_role(item) for item in value)


def to_example(record: object, config: DatasetConfig, where: str) -> Example:
    """All that the record says about what to learn is in the example, or else the record is refused."""
    if not isinstance(record, Mapping):
        raise BadRecord(f'{show(record)} is not an example. Write {{"prompt": ..., "completion": ...}}.')
    record = {name: value for name, value in record.items() if not is_ignored(name, config.columns)}
    try:
        cells = _Cells(record, columns_of(record, config.columns), config)
    except BadRecord:
        refuse_preferences(record)
        raise
    if "text" in cells.parts:
        text, unused = cells.text("text"), _check_unused(cells, None)
        return Example(where, text=text if text.strip() else "", parts=cells.parts, unused=unused)

    turns = _conversation(cells)
    if not turns or not is_target(turns[-1]):
        refuse_preferences(record)  # then the reply is in other columns
    notes = (PASSED_OVER,) if any(map(is_passed_over, turns)) else ()
    empty = Example(where, parts=cells.parts, unused=_check_unused(cells, turns), notes=notes)
    while turns and not is_target(turns[-1]):
        turns.pop()
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
        return empty
    tools = as_list(cells.value("tools"), "tools") or None
    return replace(empty, messages=turns, tools=tools, variables=_variables(cells))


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


def _check_unused(cells: _Cells, turns: list[Message] | None) -> tuple[str, ...]:
    parts = set(cells.parts)
    if cells.holds_turns("prompt"):
        parts -= {"input", "history"}
    outranked = set(MAIN_PARTS) - parts
    if "messages" in parts:
        # Half of a conversation outranks nothing: the other column may be its other half.
        roles = [turn["role"] for turn in turns or ()]
        if "user" not in roles:
            outranked.remove("prompt")
        if roles[-1:] != ["assistant"]:
            outranked.remove("completion")
    used = [name for part in parts for name in cells.parts[part]]
    return check_unused(cells.record, used, turns, outranked, cells.config.columns)


def _conversation(cells: _Cells) -> list[Message]:
    turns = cells.turns("messages") if "messages" in cells.parts else _prompt(cells) + _completion(cells)
    system = cells.text("system")
    if not system.strip():
        return turns
    if not turns or turns[0]["role"] != "system":
        return [{"role": "system", "content": system}, *turns]
    if system.strip() not in turns[0]["content"] and "dropped_system" not in cells.config.allow:
        name = cells.name("system")
        raise BadRecord(
            f"{show(name)} differs from the conversation's own system message, and would be left out. Keep one of "
            f"them, or give {ignoring([name], cells.config.columns)}, or dataset.allow=[dropped_system] to leave it "
            "out only where there are two."
        )
    return turns


def _prompt(cells: _Cells) -> list[Message]:
    if cells.holds_turns("prompt"):
        return cells.turns("prompt")
    return [*_history(cells), {"role": "user", "content": cells.text("prompt", "input")}]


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


def _column_text(value: object, name: str, is_joined: bool) -> str:
    """Among joined columns, a list has one item a line. Choices get the letters that answers call them by."""
    is_choices = is_joined and plain_name(name) in ("choices", "options")
    if is_choices and isinstance(value, str) and value.startswith('["'):  # a table's cell
        value = from_json(value, name)
    if not is_joined or not isinstance(value, list) or any(isinstance(item, Mapping) for item in value):
        return as_text(value, name)
    items = [as_text(item, name) for item in value]
    if is_choices and len(items) <= len(string.ascii_uppercase):
        items = [f"{letter}. {item}" for letter, item in zip(string.ascii_uppercase, items, strict=False)]
    return "\n".join(items)


def _first_role(cell: object) -> str | None:
    """In text that spells a list of turns, as JSON or Python does."""
    if isinstance(cell, str) and _SPELT_TURNS.match(cell) and (found := _SPELT_ROLE.search(cell)):
        return found[1]
    return None


def _lacks_role(item: object) -> bool:
    return not isinstance(item, Mapping) or not {"role", "from"} & set(map(plain_name, item))
