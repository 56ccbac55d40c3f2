"""Keeping widened weights out of what autograd saves for backward.

A saved weight would keep its unit's memory until backward, and so the whole base would be widened at once. In its
place autograd gets a note of where the weight lay. Nothing is ever freed that a tensor still points to.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.packed import autocast


class _Place(NamedTuple):
    """Of a view of the widened unit."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor) -> "_Place":
        return cls(view.shape, view.stride(), int(view.storage_offset()))


class _Cast(NamedTuple):
    """A view of the copy that autocast has made of a weight."""

    weight: _Place
    dtype: torch.dtype
    view: _Place


class SavedWeights(torch.autograd.graph.saved_tensors_hooks):
    """For one call of a unit, whose weights are views of `wide`. `widen_again` gives backward the same values.

    Only the innermost hooks are in force. So other tensors are handed on to those around, such as a checkpoint's.
    """

    def __init__(self, wide: Tensor, widen_again: Callable[[], Tensor]) -> None:
        memory, dtype = torch_private.storage_id(wide), wide.dtype
        pack_other, unpack_other = torch_private.saved_tensor_hooks() or (_keep, _check)

        # Autograd holds these two until backward, so they must not hold `wide`.
        @torch_private.never_compiled
        def pack(tensor: Tensor) -> Any:
            if tensor.dtype is dtype and torch_private.storage_id(tensor) == memory:
                return _Place.of(tensor)
            if autocast.sources:
                weight = autocast.sources.get(torch_private.storage_id(tensor))
                if weight is not None and torch_private.storage_id(weight) == memory:
                    return _Cast(_Place.of(weight), tensor.dtype, _Place.of(tensor))
            return pack_other(tensor)

        @torch_private.never_compiled
        def unpack(saved: Any) -> Tensor:
            if type(saved) is _Place:
                return widen_again().as_strided(*saved)
            if type(saved) is _Cast:
                return widen_again().as_strided(*saved.weight).to(saved.dtype).as_strided(*saved.view)
            return unpack_other(saved)

        super().__init__(pack, unpack)


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    # A node that held its own output would never be freed.
    return tensor if tensor.grad_fn is None else tensor.detach(), torch_private.version(tensor)


def _check(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd leaves this check to the hooks, if there are any. Scripts and searches know it by its words."""
    tensor, version = saved
    if torch_private.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a "
            f"{tensor.dtype} tensor of shape {list(tensor.shape)} is at version {torch_private.version(tensor)}; "
            f"expected version {version} instead."
        )
    return tensor
