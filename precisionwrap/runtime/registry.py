"""From a parameter or a module back to its wrapped model, for code that is handed nothing else."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from precisionwrap.runtime.runtime import Runtime

_owners = WeakIdKeyDictionary()
_names = WeakIdKeyDictionary()
_runtimes: "weakref.WeakKeyDictionary[Runtime, None]" = weakref.WeakKeyDictionary()


def register(member: Tensor | nn.Module, runtime: "Runtime") -> None:
    _owners[member] = weakref.ref(runtime)
    _runtimes[runtime] = None


def runtimes() -> "list[Runtime]":
    """Those of all wrapped models that are alive, in the order of their wrapping."""
    return list(_runtimes)


def runtime_for(member: Tensor | nn.Module) -> "Runtime | None":
    owner = _owners.get(member)
    return owner() if owner else None


def note_unwrapped(param: Tensor, name: str) -> None:
    """Record a parameter that wrapping is about to keep or replace."""
    _names[param] = name


def replaced_name(param: Tensor) -> str | None:
    """The parameter's name, if wrapping has put another in its place."""
    return None if param in _owners else _names.get(param)


def was_wrapped(param: Tensor) -> bool:
    return param in _owners
