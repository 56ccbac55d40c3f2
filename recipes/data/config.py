"""The `dataset` section of a job's config. conf/dataset/default.yaml has its defaults, and says what each key means."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from recipes.errors import RecipeError
from recipes.settings import Count, Flag, Name, Names, PositiveNumber, Section, as_tuple, use

Allowance = Literal["dropped_system", "dropped_tools", "unread_marks", "doubled_markup"]

_OneOrMore = Annotated[Name | Annotated[Names, Field(min_length=1)], use("a name or path, or a list of them")]


class Columns(Section):
    """The data's own names for its columns. `None` looks for the usual ones, and several are joined."""

    prompt: _OneOrMore | None = None
    completion: _OneOrMore | None = None
    messages: Name | None = None
    text: _OneOrMore | None = None
    ignore: Names = ()

    @property
    def named(self) -> dict[str, tuple[str, ...]]:
        """The columns that the user gave for each part."""
        return {part: listed(names) for part, names in self if names and part != "ignore"}


class DatasetConfig(Section):
    path: _OneOrMore | None
    weights: (
        Annotated[tuple[PositiveNumber, ...], BeforeValidator(as_tuple), use("a list of numbers above zero")]
        | None
    )
    name: Name | None
    subset: Name | None
    split: Name
    columns: Columns
    allow: Annotated[
        tuple[Allowance, ...],
        BeforeValidator(as_tuple),
        use(f"a list of any of {', '.join(get_args(Allowance))}"),
    ]
    held_out: Count
    held_out_path: _OneOrMore | None
    encoding: Name | None
    quoted: Flag | None
    chat_template: Name | None
    cache_dir: Name | None

    @field_validator("encoding")
    @classmethod
    def _is_known_to_python(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(
                f"is {encoding!r}. Use a name that Python knows, such as cp1250 or shift_jis."
            ) from None
        return encoding

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.path is not None and self.name is not None:
            raise RecipeError("dataset.path and dataset.name are both set. Give a file or a hub dataset.")
        if self.weights is not None and len(self.weights) != len(listed(self.path)):
            raise RecipeError(
                f"dataset.weights has {len(self.weights)} numbers, and dataset.path has {len(listed(self.path))} "
                "entries. Give one number for each entry. A glob or a folder is one entry."
            )
        return self

    @property
    def is_demo(self) -> bool:
        return self.path is None and self.name is None


def listed(names: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """The value of a key that takes one name or several."""
    return (names,) if isinstance(names, str) else names or ()


def override(key: str, value: str | Sequence[str]) -> str:
    """`key=a` or `key=[a,b]`, as it is typed in a shell."""
    spelt = _spelt(value) if isinstance(value, str) else f"[{','.join(map(_spelt, value))}]"
    return shlex.quote(f"{key}={spelt}") if '"' in spelt else f"{key}={spelt}"


def _spelt(name: str) -> str:
    """In quotes, unless Hydra reads it without."""
    return name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", name) else json.dumps(name, ensure_ascii=False)
