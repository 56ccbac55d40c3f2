"""Which of a record's columns is the prompt, the completion, the conversation, and so on."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from precisionwrap.tools import some
from recipes.data.config import Columns
from recipes.data.records.values import BadRecord, is_blank, plain_name, show

# Each part that a column can play, and the names that it goes by.
_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question", "instruction"),
    "completion": ("completion", "answer", "output", "response"),
    "text": ("text",),
    "input": ("input", "context"),
    "system": ("system", "systemprompt"),
    "history": ("history",),
    "tools": ("tools",),
    "chat_template_kwargs": ("chattemplatekwargs",),
}
# The parts that each form of record has.
_FORMS = {
    "messages": ("messages", "system", "tools", "chat_template_kwargs"),
    "prompt": ("prompt", "completion", "input", "system", "history", "tools", "chat_template_kwargs"),
    "text": ("text",),
}
_OVERRIDE = "Name yours, as in dataset.columns.prompt=NAME dataset.columns.completion=NAME."

Candidates = dict[str, list[str]]  # for each part, the columns that could play it


def columns_of(record: Mapping[str, Any], columns: Columns) -> dict[str, str]:
    """The column that plays each part in this record.

    Where data of several forms share a table, each row leaves the other forms' columns empty.
    """
    names = tuple(record)
    first_choice = found = find_columns(names, columns)
    with suppress(BadRecord):  # no other form is left, so the record is simply empty
        while True:
            main = [found[part] for part in ("messages", "prompt", "completion", "text") if part in found]
            if not all(is_blank(record[name]) for name in main):
                return found
            names = tuple(name for name in names if name not in main)
            found = find_columns(names, columns)
    return first_choice


@functools.lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], columns: Columns) -> dict[str, str]:
    """The column that plays each part, by the names alone."""
    named = {part: name for part, name in columns if name is not None}
    candidates = _candidates(names, named)
    form = _form(candidates, named)
    if fault := _lack(names, named, candidates, form) or _rivalry(candidates, form):
        raise BadRecord(fault, known=sum(map(len, candidates.values())))
    return {part: candidates[part][0] for part in _FORMS[form] if candidates[part]}


def _candidates(names: tuple[str, ...], named: dict[str, str]) -> Candidates:
    taken = {plain_name(name) for name in named.values()}
    candidates = {}
    for part, usual in _USUAL_NAMES.items():
        wanted = {plain_name(named[part])} if part in named else set(usual) - taken
        candidates[part] = [name for name in names if plain_name(name) in wanted]
    if not candidates["prompt"] and "prompt" not in named:  # a pair of input and output
        candidates["prompt"], candidates["input"] = candidates["input"], []
    if not candidates["tools"]:  # OpenAI's older name
        candidates["tools"] = [name for name in names if name == "functions"]
    return candidates


def _form(candidates: Candidates, named: dict[str, str]) -> str:
    if named:
        return next((form for form in ("messages", "text") if form in named), "prompt")
    if candidates["messages"]:
        return "messages"
    # Beside half of a pair, a text column may as well be the other half.
    if candidates["text"] and not candidates["prompt"] and not candidates["completion"]:
        return "text"
    return "prompt"


def _lack(names: tuple[str, ...], named: dict[str, str], candidates: Candidates, form: str) -> str | None:
    """The message for a column that is needed and is not there."""
    listed = some((show(name) for name in names if name), 12) or "none"
    for part, name in named.items():
        if not candidates[part]:
            return f"dataset.columns.{part} is {name!r}, but the columns are {listed}."
    lacking = [part for part in ("prompt", "completion") if not candidates[part]]
    if form != "prompt" or not lacking:
        return None
    if len(lacking) == 1:
        return f"there is no {' or '.join(_USUAL_NAMES[lacking[0]])} beside {listed}. {_OVERRIDE}"
    return f"the columns are {listed}, and not messages, text, or a prompt and a completion. {_OVERRIDE}"


def _rivalry(candidates: Candidates, form: str) -> str | None:
    """The message for a part that two columns could play."""
    for part in _FORMS[form]:
        rivals = candidates[part]
        if len(rivals) > 1:
            can_choose = part in Columns.model_fields and len(set(map(plain_name, rivals))) > 1
            way_out = f"Choose with dataset.columns.{part}=NAME" if can_choose else "Rename one"
            return f"{' and '.join(map(show, rivals))} could each be the {part}. {way_out}."
    return None
