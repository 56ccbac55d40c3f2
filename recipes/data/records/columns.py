"""Which of a record's columns is the prompt, the completion, the conversation, and so on."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from precisionwrap.tools import some
from recipes.data.config import Columns, override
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
_LAST_RESORTS = {
    "prompt": ("query", "problem"),
    "tools": ("functions",),
}  # ms-swift's, and OpenAI's older name
MAIN_PARTS = ("messages", "prompt", "completion", "text")
# The parts that each form of record has.
_FORMS = {
    "messages": ("messages", "system", "tools", "chat_template_kwargs"),
    "prompt": ("prompt", "completion", "input", "system", "history", "tools", "chat_template_kwargs"),
    "text": ("text",),
}
_OVERRIDE = "Name yours, as in dataset.columns.prompt=NAME dataset.columns.completion=NAME."

Parts = dict[str, list[str]]  # for each part, the columns that play it
Named = dict[str, tuple[str, ...]]  # and those that the user gave for it


def columns_of(record: Mapping[str, Any], columns: Columns) -> Parts:
    """The columns that play each part in this record.

    Where data of several forms share a table, each row leaves the other forms' columns empty.
    """
    names = tuple(record)
    first_choice = found = find_columns(names, columns)
    with suppress(BadRecord):  # no other form is left, so the record is simply empty
        while True:
            main = [name for part in MAIN_PARTS for name in found.get(part, ())]
            if not all(is_blank(record[name]) for name in main):
                return found
            names = tuple(name for name in names if name not in main)
            found = find_columns(names, columns)
    return first_choice


@functools.lru_cache(maxsize=256)
def find_columns(names: tuple[str, ...], columns: Columns) -> Parts:
    """The columns that play each part, by the names alone."""
    names, named = tuple(name for name in names if not is_ignored(name, columns)), columns.named
    candidates = _candidates(names, named)
    form = _form(candidates, named)
    if fault := _lack(names, named, candidates, form) or _rivalry(named, candidates, form):
        raise BadRecord(fault, known=sum(map(len, candidates.values())))
    return {part: candidates[part] for part in _FORMS[form] if candidates[part]}


def is_ignored(name: str, columns: Columns) -> bool:
    return any(plain_name(name) == plain_name(ignored) for ignored in columns.ignore)


def usual_part(name: str) -> str | None:
    """The part that a column of this name plays in its own form of record."""
    for names_by_part in (_USUAL_NAMES, _LAST_RESORTS):
        for part, usual in names_by_part.items():
            if plain_name(name) in usual:
                return part
    return None


def _candidates(names: tuple[str, ...], named: Named) -> Parts:
    taken = {plain_name(name) for given in named.values() for name in given}
    free = [name for name in names if plain_name(name) not in taken]
    candidates = {part: _matching(free, usual) for part, usual in _USUAL_NAMES.items()}
    candidates |= {part: _matching(names, given) for part, given in named.items()}
    if not candidates["prompt"] and "prompt" not in named:  # a pair of input and output
        candidates["prompt"], candidates["input"] = candidates["input"], []
    for part, usual in _LAST_RESORTS.items():
        if not candidates[part] and part not in named:
            candidates[part] = _matching(free, usual)
    return candidates


def _matching(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """In the order of `wanted`."""
    return [name for each in wanted for name in names if plain_name(name) == plain_name(each)]


def _form(candidates: Parts, named: Named) -> str:
    if named:
        return next((form for form in ("messages", "text") if form in named), "prompt")
    if candidates["messages"]:
        return "messages"
    # Beside half of a pair, a text column may as well be the other half.
    if candidates["text"] and not candidates["prompt"] and not candidates["completion"]:
        return "text"
    return "prompt"


def _lack(names: tuple[str, ...], named: Named, candidates: Parts, form: str) -> str | None:
    """The message for a column that is needed and is not there."""
    listed = some((show(name) for name in names if name), 12) or "none"
    for part, given in named.items():
        for name in given:
            if not _matching(names, [name]):
                return f"dataset.columns.{part} is {name!r}, but the columns are {listed}."
    lacking = [part for part in ("prompt", "completion") if not candidates[part]]
    if form != "prompt" or not lacking:
        return None
    if len(lacking) == 1:
        return f"there is no {' or '.join(_USUAL_NAMES[lacking[0]])} beside {listed}. {_OVERRIDE}"
    return f"the columns are {listed}, and not messages, text, or a prompt and a completion. {_OVERRIDE}"


def _rivalry(named: Named, candidates: Parts, form: str) -> str | None:
    """The message for a part that two columns could play."""
    for part in _FORMS[form]:
        rivals = candidates[part]
        if len(set(map(plain_name, rivals))) < len(rivals):
            way_out = "Rename one"
        elif len(rivals) > 1 and part not in named:
            way_out = "Leave one out with dataset.columns.ignore=[NAME]"
            if part in ("prompt", "completion"):
                way_out += f", or join them with {override(f'dataset.columns.{part}', rivals)}"
        else:
            continue
        return f"{' and '.join(map(show, rivals))} could each be the {part}. {way_out}."
    return None
