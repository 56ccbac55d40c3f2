"""What the sections of a job's config are made of: checked types, and one-line messages for bad values.

pydantic does the checking. Each type says what to use instead, so that a mistake reads
`batch_size is 0. Use a whole number, 1 or more.`
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from precisionwrap.tools import closest
from recipes.errors import MISTAKES, RecipeError


def use(advice: str) -> WrapValidator:
    """The last annotation of a type. Whatever the earlier ones refuse, the message advises this."""

    def check(value: object, earlier_checks: Callable[[object], object]) -> object:
        try:
            return earlier_checks(value)
        except ValidationError:
            raise ValueError(f"is {value!r}. Use {advice}.") from None

    return WrapValidator(check)


def one_of(*options: str) -> BeforeValidator:
    def check(value: object) -> object:
        if value not in options:
            raise ValueError(f"is {value!r}. Use one of {', '.join(options)}.{closest(value, options)}")
        return value

    return BeforeValidator(check)


def _as_name(value: object) -> object:
    """Hydra reads a folder named 2024 as a number, and a shell leaves the tilde of `a.b=~/c` alone."""
    if isinstance(value, bool) or not isinstance(value, str | int | Path):
        return value
    text = str(value)
    return str(Path(text).expanduser()) if text.startswith("~") else text


def as_tuple(value: object) -> object:
    if isinstance(value, str):
        return (value,)
    return tuple(value) if isinstance(value, list) else value


Flag = Annotated[bool, use("true or false")]
Count = Annotated[int, Field(ge=0), use("a whole number, 0 or more")]
PositiveCount = Annotated[int, Field(ge=1), use("a whole number, 1 or more")]
Number = Annotated[int | float, Field(ge=0, lt=math.inf), use("a number, 0 or more")]
PositiveNumber = Annotated[int | float, Field(gt=0, lt=math.inf), use("a finite number above zero")]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_name), use("one name or path")]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_tuple), use("a list of names")]


class Section(BaseModel):
    """A frozen group of keys.

    A validator's `ValueError` goes on from the key's name, as "is 0. Use ..." does. A `RecipeError` is shown as it is.
    """

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True)

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """The section, or a `RecipeError` for the first mistake in it."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RecipeError(_message(error.errors()[0])) from None

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, values: Any) -> Any:
        known = ", ".join(cls.model_fields)
        if not isinstance(values, Mapping):
            raise ValueError(f"is {values!r}. Use a mapping with the keys {known}.")
        for key in values:
            if key not in cls.model_fields and cls.model_config["extra"] == "forbid":
                raise ValueError(
                    f"has no field {key!r}.{closest(key, cls.model_fields)} Its fields are {known}."
                )
        return values


def _message(mistake: Mapping[str, Any]) -> str:
    key = ".".join(map(str, mistake["loc"])) or "The recipe"
    if mistake["type"] == "missing":
        return f"{key} is missing. Give it a value."
    if mistake["type"] != "value_error":
        return f"{key} is {mistake['input']!r}. {mistake['msg']}."
    cause = mistake["ctx"]["error"]
    return str(cause) if isinstance(cause, MISTAKES) else f"{key} {cause}"
