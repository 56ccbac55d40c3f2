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
    torch.utils.hooks.unserializable_hook(hook)
    for tensor in (output,) if isinstance(output, Tensor) else tensors_in(output):
        if (node := tensor.grad_fn) is not None:
            torch_private.add_gradient_hook(tensor, node, hook)
        # A view loses its hooks when it is changed in place, as by `out += x`, while its base keeps them.
        if (base := tensor._base) is not None and (node := base.grad_fn) is not None and not _is_older(node):
            torch_private.add_gradient_hook(base, node, hook)


def _is_older(node: Any) -> bool:
    # A recomputation may return a view of what the first forward made, which backward reaches much later.
    return torch_private.in_backward() and torch_private.will_execute(node)


def weak_hook(method: Any, argument: Any) -> Callable[[Tensor | None], None]:
    """A gradient hook for a parameter. The garbage collector cannot see through torch's C++ objects, so a
    hook that held its backend would keep the model alive for ever."""
    function, owner_ref, argument_ref = method.__func__, weakref.ref(method.__self__), weakref.ref(argument)

    def hook(grad: Tensor | None) -> None:
        if grad is not None and (owner := owner_ref()) is not None:
            function(owner, argument_ref())

    return torch.utils.hooks.unserializable_hook(hook)
