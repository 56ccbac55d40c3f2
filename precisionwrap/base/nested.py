"""Tensors inside the containers that modules take and return."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to its tensors.

    A container in which nothing changes is returned itself, since a module may write to it. Other
    objects, such as key-value caches, are never opened.
    """
    return _map(function, value)[0]


def _map(function: Callable[[Tensor], Tensor], value: Any) -> tuple[Any, bool]:
    """Also says whether anything changed, because torch.compile cannot compare containers by identity."""
    if isinstance(value, Tensor):
        result = function(value)
        return result, result is not value
    items: dict[Any, Any]
    if isinstance(value, (tuple, list)):
        items = dict(enumerate(value))
    elif isinstance(value, MutableMapping):
        items = dict(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value, False
    changes = {}
    for key, item in items.items():
        result, changed = _map(function, item)
        if changed:
            changes[key] = result
    return (_rebuild(value, items, changes), True) if changes else (value, False)


def _rebuild(value: Any, items: dict[Any, Any], changes: dict[Any, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        members = list({**items, **changes}.values())
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if type(value) is dict:
        return {**items, **changes}
    value = copy.copy(value)
    for key, item in changes.items():
        if isinstance(value, MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
