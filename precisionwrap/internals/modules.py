"""Reading a module tree: names without wrappers, leaves, and where each tensor is held."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import Tensor, nn

from precisionwrap.errors import PolicyError, closest
from precisionwrap.internals import torch_private

Slot = tuple[nn.Module, str]


def clean(name: str) -> str:
    """A module's or tensor's name as the unwrapped model has it."""
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPER_NAMES)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module under each of its clean names. A wrapper comes before the module that it wraps."""
    return ((clean(name), module) for name, module in model.named_modules(remove_duplicate=False))


def unwrapped(module: nn.Module) -> nn.Module:
    for name, child in module.named_children():
        if name in torch_private.WRAPPER_NAMES:
            return unwrapped(child)
    return module


def is_leaf(module: nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def held(model: nn.Module, *, buffers: bool = False) -> list[tuple[Tensor, dict[str, Slot]]]:
    """Each parameter (or buffer) once, with all its names and the attribute behind each."""
    own = torch_private.buffers_of if buffers else torch_private.parameters_of
    found: dict[int, tuple[Tensor, dict[str, Slot]]] = {}
    for path, module in named_modules(model):
        for attribute, tensor in own(module).items():
            if tensor is not None:
                name = f"{path}.{attribute}" if path else attribute
                found.setdefault(id(tensor), (tensor, {}))[1][name] = (module, attribute)
    return list(found.values())


def matching(field: str, glob: str, names: Iterable[str], model: nn.Module) -> set[str]:
    """The names that a user's glob selects. Selecting none is an error."""
    names = [name for name in names if name]
    if found := {name for name in names if fnmatchcase(name, glob)}:
        return found
    # A glob is usually wrong in its last part, and that is what to suggest by.
    options = {name.rpartition(".")[2]: starred(name) for name in reversed(names)}
    hint = closest(glob.rpartition(".")[2].strip("*"), options, show=options) or closest(
        glob, options.values(), 0.3
    )
    raise PolicyError(
        f'{field} has "{glob}", which matches nothing in {type(unwrapped(model)).__name__}.{hint} '
        "Print the model to list its modules."
    )


def starred(name: str) -> str:
    """One name for a tensor in every layer: `layers.3.norm` becomes `layers.*.norm`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)
