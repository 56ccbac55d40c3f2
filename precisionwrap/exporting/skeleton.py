"""A copy of a wrapped model as it was before wrapping, with other tensors in it.

Another library's saving code reads names, shapes and classes from the model, and wrapping changes all three.
"""

import sys
from collections.abc import Mapping

from torch import Tensor, nn

from precisionwrap.internals import modules, torch_private
from precisionwrap.plan.plan import TensorPlan


def skeleton(model: nn.Module, tensors: Mapping[TensorPlan, Tensor]) -> nn.Module:
    """The module tree in evaluation mode, without wrappers or hooks. Other attributes are the model's own."""
    copies: dict[nn.Module, nn.Module] = {}
    root = _copy_tree(model, copies)
    for plan, tensor in tensors.items():
        value = tensor if plan.is_buffer else nn.Parameter(tensor, requires_grad=False)
        members = torch_private.buffers_of if plan.is_buffer else torch_private.parameters_of
        for module, attribute in plan.slots.values():
            vars(copies[module]).pop(attribute, None)  # A backend may have left a view of the weight here.
            members(copies[module])[attribute] = value
    return root


def _copy_tree(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    module = modules.unwrapped(module)
    if module in copies:
        return copies[module]
    copy = copies[module] = object.__new__(_own_class(type(module)))
    vars(copy).update(vars(module))
    vars(copy).pop("forward", None)
    vars(copy).update(vars(nn.Module()), training=False)  # empty members and hooks
    # Parameters are `None` until `skeleton` fills them. Buffers that no file holds stay the model's own.
    torch_private.parameters_of(copy).update(dict.fromkeys(torch_private.parameters_of(module)))
    for name, buffer in torch_private.buffers_of(module).items():
        copy.register_buffer(name, buffer, persistent=torch_private.is_persistent(module, name))
    for name, child in torch_private.children_of(module).items():
        torch_private.children_of(copy)[name] = None if child is None else _copy_tree(child, copies)
    return copy


def _own_class(cls: type[nn.Module]) -> type[nn.Module]:
    """Undo the subclasses that wrapping makes at run time: torch's, and those named like their base."""
    base = cls.__bases__[-1]
    if getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls:
        return cls
    return _own_class(base) if cls.__module__.startswith("torch.") or cls.__name__ == base.__name__ else cls
