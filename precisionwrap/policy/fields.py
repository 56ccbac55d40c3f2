"""Checks for single config fields. Each returns the value in its canonical form, or raises."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import torch

from precisionwrap.errors import PolicyError, closest

T = TypeVar("T")

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SPELLINGS = {
    torch.float32: ("float32", "fp32", "f32", "float"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float16: ("float16", "fp16", "f16", "half"),
    torch.int8: ("int8",),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype(field: str, value: object, allowed: Sequence[torch.dtype] = FLOATS) -> torch.dtype:
    text = str(value).strip().lower().removeprefix("torch.")
    for option in allowed:
        if text in _SPELLINGS[option]:
            return option
    names = [dtype_name(option) for option in allowed]
    raise PolicyError(f"{field} is {value!r}. Use one of {', '.join(names)}.{closest(text, names)}")


def choice(field: str, value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise PolicyError(f"{field} is {value!r}. Use one of {', '.join(options)}.{closest(value, options)}")
    return value


def flag(field: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise PolicyError(f"{field} is {value!r}. Use true or false.")
    return value


def integer(field: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise PolicyError(f"{field} is {value!r}. Use a whole number, {least} or more.")
    return int(value)


def positive(field: str, value: object, *, finite: bool = False) -> float:
    if isinstance(value, str) and value.lower() in ("inf", "infinity"):  # YAML's own spelling is .inf
        value = math.inf
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not number > 0 or (finite and number == math.inf):
        raise PolicyError(f"{field} is {value!r}. Use a {'finite ' * finite}number above zero.")
    return number


def patterns(field: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        items = tuple(item.__name__ if isinstance(item, type) else item for item in value)
        if all(isinstance(item, str) and item for item in items):
            return items
    raise PolicyError(f"{field} is {value!r}. Use a list of strings.")


def known_keys(field: str, values: object, cls: type) -> dict[str, Any]:
    """`values` as a dict, if it is a mapping of fields of the dataclass `cls`."""
    known = [f.name for f in dataclasses.fields(cls)]
    if not isinstance(values, Mapping):
        raise PolicyError(f"{field} is {values!r}. Use a mapping with the keys {', '.join(known)}.")
    for key in values:
        if key not in known:
            raise PolicyError(
                f"{field} has no field {key!r}.{closest(key, known)} Its fields are {', '.join(known)}."
            )
    return dict(values)


def section(field: str, value: object, cls: type[T]) -> T:
    """An instance of the dataclass `cls`, from one or from a mapping of its fields."""
    return value if isinstance(value, cls) else cls(**known_keys(field, value, cls))


def assign(frozen: object, **values: Any) -> None:
    """Store canonical values on a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
