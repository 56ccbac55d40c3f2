"""Tensors that share a weight's memory, and see each operation on themselves and on their views."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import map_tensors, tensors_in

_WRITING_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
_COPYING = ("__reduce_ex__", "__deepcopy__")


class Alias(Tensor):
    """A subclass overrides `operate`. Results that are not views are plain tensors, and so are copies and pickles."""

    owner: Any  # what the subclass needs to know of the weight

    @classmethod
    def of(cls, tensor: Tensor, owner: Any) -> Self:
        """`tensor` itself becomes the alias, so it must be a new object."""
        tensor.__class__ = cls
        vars(tensor)["owner"] = owner
        return tensor  # type: ignore[return-value]

    @classmethod
    def operate(cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclass_functions():
            if function.__name__ in _COPYING:
                return function(args[0].detach(), *args[1:], **kwargs)
            aliases = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            return map_tensors(
                lambda result: cls._follow(result, aliases), cls.operate(function, args, kwargs)
            )

    @classmethod
    def _follow(cls, result: Tensor, aliases: list[Self]) -> Tensor:
        if type(result) is Tensor and result.layout == torch.strided:
            for alias in aliases:
                if result.untyped_storage() is alias.untyped_storage():
                    return cls.of(result, alias.owner)
        return result


def written_by(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that this call changes in place."""
    name = function.__name__
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return tensors_in(args[0] if args else kwargs.get("tensor"))  # `nn.init` passes it by name
    return tensors_in(kwargs.get("out"))
