"""Widened weights under autocast.

Autocast casts an fp32 weight inside each product, where nothing can see it, and autograd keeps that copy until
backward. In the end that is the whole base in 16 bits. So these weights make the same cast themselves, just
before the product, and `SavedWeights` can tell where the copy came from.
"""

from typing import Any

import torch
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.packed.placeholder import WidenedWeight

_PRODUCTS = frozenset(
    {
        torch.nn.functional.linear,
        torch.addmm,
        torch.mm,
        torch.bmm,
        torch.matmul,
        Tensor.matmul,
        Tensor.__matmul__,
    }
)

sources: dict[
    int | None, Tensor
] = {}  # while a product runs: the weight behind each cast, by the cast's storage


class _CastsItself:
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_private.without_subclass_functions():
            if torch.compiler.is_compiling():  # a graph chooses for itself what to save
                return func(*args, **kwargs or {})
            return _call(func, args, kwargs or {})


class AutocastWeight(_CastsItself, WidenedWeight):
    """A `WidenedWeight` in fp32."""


class _View(_CastsItself, Tensor):
    """Of such a weight, as one expert of a stack is."""


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _PRODUCTS and torch.is_autocast_enabled(device := args[0].device.type):
        dtype = torch.get_autocast_dtype(device)
        try:
            return func(
                *[_cast(arg, dtype) if isinstance(arg, _CastsItself) else arg for arg in args], **kwargs
            )
        finally:
            sources.clear()
    result = func(*args, **kwargs)
    if type(result) is Tensor and args and isinstance(args[0], _CastsItself):
        is_view = torch_private.storage_id(result) == torch_private.storage_id(args[0])  # type: ignore[arg-type]
        return result.as_subclass(_View) if is_view else result
    return result


def _cast(weight: Any, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype)
    sources[torch_private.storage_id(cast)] = weight
    return cast
