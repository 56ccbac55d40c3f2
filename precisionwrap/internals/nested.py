"""Tensors inside the containers that modules take and return."""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to its tensors.

    A container in which nothing changes is returned itself, since a module may write to it. Other
    objects, such as key-value caches, are never opened.
    """
    return _map(function, value, write_through=False)[0]


def map_arguments(
    function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """`map_tensors` for a call. Where a mapping has to be copied, writes to the copy reach the original too."""
    write_through = not torch.compiler.is_compiling()
    return (
        _map(function, args, write_through)[0],
        {name: _map(function, value, write_through)[0] for name, value in kwargs.items()},
    )


def map_through_tuples(
    function: Callable[[Any], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """Apply `function` to each argument but `None`. Only tuples are opened: nothing can write to those."""
    return _map_tuple(function, args), dict(zip(kwargs, _map_members(function, kwargs.values()), strict=True))


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _map_members(function: Callable[[Any], Any], members: Iterable[Any]) -> list[Any]:
    mapped = []
    for member in members:
        if isinstance(member, tuple):
            member = _map_tuple(function, member)
        elif member is not None:
            member = function(member)
        mapped.append(member)
    return mapped


def _map_tuple(function: Callable[[Any], Any], value: tuple[Any, ...]) -> Any:
    if type(value) is tuple:
        return tuple(_map_members(function, value))
    return type(value)(*_map_members(function, value)) if hasattr(value, "_fields") else function(value)


def _map(function: Callable[[Tensor], Tensor], value: Any, write_through: bool) -> tuple[Any, bool]:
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
        result, changed = _map(function, item, write_through)
        if changed:
            changes[key] = result
    if not changes:
        return value, False
    rebuilt = _rebuild(value, items, changes)
    if write_through and isinstance(value, MutableMapping):
        rebuilt = _linked(rebuilt, value)
    return rebuilt, True


def _rebuild(value: Any, items: dict[Any, Any], changes: dict[Any, Any]) -> Any:
    if isinstance(value, (tuple, list)):
        members = list({**items, **changes}.values())
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if type(value) is dict:
        return {**items, **changes}
    if isinstance(value, _WriteThrough):  # making a copy of a copy is not one of the module's writes
        original, value._original = value._original, None
        duplicate = copy.copy(value)
        value._original, value = original, duplicate
    else:
        value = copy.copy(value)
    for key, item in changes.items():
        if isinstance(value, MutableMapping):
            value[key] = item
        else:
            object.__setattr__(value, key, item)
    return value


class _WriteThrough:
    """Mixed into the class of a mapping's copy."""

    _original: Any = None

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)  # type: ignore[misc]
        if self._original is not None:
            self._original[key] = value

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)  # type: ignore[misc]
        if self._original is not None:
            self._original.pop(key, None)

    # A dict's own versions of these would go round the two methods above.
    update, setdefault, clear = MutableMapping.update, MutableMapping.setdefault, MutableMapping.clear

    def pop(self, key: Any, *default: Any) -> Any:
        if self._original is not None:
            self._original.pop(key, None)
        return super().pop(key, *default)  # type: ignore[misc]


@functools.cache
def _with_write_through(kind: type) -> type:
    return kind if issubclass(kind, _WriteThrough) else type(kind.__name__, (_WriteThrough, kind), {})


def _linked(duplicate: Any, original: Any) -> Any:
    own_kind: type = type(duplicate)
    kind: Any = _with_write_through(own_kind)
    linked = kind.__new__(kind)
    vars(linked).update(getattr(duplicate, "__dict__", {}), _original=None)
    if isinstance(duplicate, dict):  # its items are not among its attributes
        for key, item in duplicate.items():
            linked[key] = item
    if isinstance(duplicate, defaultdict):
        linked.default_factory = duplicate.default_factory
    vars(linked)["_original"] = original
    return linked
