"""From a parameter back to its wrapped model, for code that is handed only an optimizer."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from precisionwrap.runtime.runtime import Runtime

_owners = WeakIdKeyDictionary()
_names = WeakIdKeyDictionary()


def register(param: Tensor, runtime: "Runtime") -> None:
    _owners[param] = weakref.ref(runtime)


def runtime_for(param: Tensor) -> "Runtime | None":
    owner = _owners.get(param)
    return owner() if owner else None


def note_unwrapped(param: Tensor, name: str) -> None:
    """Record a parameter that wrapping is about to keep or replace."""
    _names[param] = name


def replaced_name(param: Tensor) -> str | None:
    """The parameter's name, if wrapping has put another in its place."""
    return None if param in _owners else _names.get(param)


def was_wrapped(param: Tensor) -> bool:
    return param in _owners
