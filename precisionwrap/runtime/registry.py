"""From a parameter or a module back to its wrapped model, for code that is handed nothing else."""

import weakref

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.internals.owners import Owners
from precisionwrap.runtime.runtime import Runtime

_owners: Owners[Runtime] = Owners()
_names = WeakIdKeyDictionary()
_runtimes: weakref.WeakKeyDictionary[Runtime, None] = weakref.WeakKeyDictionary()  # an ordered set


def register(runtime: Runtime) -> None:
    """Lead to `runtime` from its model, its parameters, and the modules that hold them."""
    _runtimes[runtime] = None
    _owners.add(runtime.model, runtime)
    for shard in runtime.shards():
        _owners.add(shard.param, runtime)
        for module, _ in shard.plan.slots.values():
            _owners.add(module, runtime)


def runtimes() -> list[Runtime]:
    """Those of all wrapped models that are alive, in the order of their wrapping."""
    return list(_runtimes)


def runtime_for(member: Tensor | nn.Module) -> Runtime | None:
    return _owners.get(member)


def note_unwrapped(param: Tensor, name: str) -> None:
    """Record a parameter that wrapping is about to keep or replace."""
    _names[param] = name


def replaced_name(param: Tensor) -> str | None:
    """The parameter's name, if wrapping has put another in its place."""
    return None if param in _owners else _names.get(param)


def was_wrapped(param: Tensor) -> bool:
    return param in _owners
