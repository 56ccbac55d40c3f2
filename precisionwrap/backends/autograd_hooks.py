"""Hooks by which a backend learns that backward has reached something."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import tensors_in


def hook_outputs(output: Any, hook: Callable[[Tensor], None]) -> None:
    """Have `hook` called, perhaps several times, when backward reaches any tensor in `output`."""
    if not torch.is_grad_enabled():
        return
    for tensor in tensors_in(output):
        # A view loses its hooks when it is changed in place, as by `out += x`, while its base keeps them.
        for hooked in (tensor, _base_to_hook(tensor)):
            if hooked is not None and hooked.grad_fn is not None:
                hooked.register_hook(torch.utils.hooks.unserializable_hook(hook))


def _base_to_hook(tensor: Tensor) -> Tensor | None:
    base = tensor._base
    if base is None or base.grad_fn is None:
        return None
    # A recomputation may return a view of what the first forward made, which backward reaches much later.
    is_older = torch_private.in_backward() and torch_private.will_execute(base.grad_fn)
    return None if is_older else base


def weak_hook(method: Callable[[Any], None], argument: Any) -> Callable[[Tensor | None], None]:
    """A gradient hook for a parameter. The garbage collector cannot see through torch's C++ objects, so a
    hook that held its backend would keep the model alive for ever."""
    method_ref, argument_ref = weakref.WeakMethod(method), weakref.ref(argument)

    def hook(grad: Tensor | None) -> None:
        if grad is not None and (alive := method_ref()) is not None:
            alive(argument_ref())

    return torch.utils.hooks.unserializable_hook(hook)
