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
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list)):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed = _changed(function, dict(value.items()))
        if changed:
            value = dict(value) if type(value) is dict else copy.copy(value)
            for key, item in changed.items():
                value[key] = item
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = _changed(
            function, {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        )
        if changed:
            value = copy.copy(value)
            for key, item in changed.items():
                object.__setattr__(value, key, item)
    return value


def _changed(function: Callable[[Tensor], Tensor], items: dict[Any, Any]) -> dict[Any, Any]:
    mapped = {key: map_tensors(function, item) for key, item in items.items()}
    return {key: item for key, item in mapped.items() if item is not items[key]}


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
