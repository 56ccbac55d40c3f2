"""Learning what another library's code does to tensors, by running it on stand-ins that hold no values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import tensors_in
from precisionwrap.shards.arrangement import Arrangement, Elements, Join, View

_aten = torch.ops.aten


class NeedsValues(Exception):
    """The code computes with these sources, and does not only rearrange them."""

    def __init__(self, sources: list[str]) -> None:
        super().__init__(f"the values of {', '.join(sources)} are needed")
        self.sources = sources


class Tracer(torch_private.DispatchMode):
    """Inside `with tracer:`, it follows its stand-ins through views, copies and joins.

    Views need no record: a tensor's strides say what it shows of its storage. So the tracer notes only what
    fills each storage.
    """

    def __init__(self) -> None:
        super().__init__()
        self._contents: dict[UntypedStorage, Elements] = {}

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A tensor on the meta device, which arrangements will call `name`."""
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._contents[tensor.untyped_storage()] = name
        return tensor

    def arrangement(self, tensor: Tensor) -> Arrangement:
        """How a tensor that was made from stand-ins gets its values from theirs."""
        storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
        elements = self._contents[storage]
        if not (tensor.is_contiguous() and tensor.nbytes == storage.nbytes()):
            elements = View(elements, shape, tensor.stride(), int(tensor.storage_offset()))
        return Arrangement(shape, elements)

    def compute(self, sources: list[str], func: Any, args: Any, kwargs: Any) -> Any:
        """Called in place of an operation that needs the values of these sources."""
        raise NeedsValues(sources)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        followed = [
            tensor for tensor in inputs if tensor.is_meta and tensor.untyped_storage() in self._contents
        ]
        if not followed or _is_view(func):
            return func(*args, **kwargs)

        if func in (
            _aten.clone.default,
            _aten._to_copy.default,
        ):  # Dtypes and devices are the reader's choice.
            result = torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="meta")
            elements = self.arrangement(args[0]).elements
        elif func in (_aten.cat.default, _aten.stack.default) and len(followed) == len(inputs):
            result = func(*args, **kwargs).contiguous()
            dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            rows = max(1, math.prod(result.shape[:dim]))
            parts = [self.arrangement(tensor) for tensor in followed]
            elements = Join(tuple(p.elements for p in parts), rows, tuple(p.numel // rows for p in parts))
        else:
            sources = [name for tensor in followed for name in self.arrangement(tensor).sources()]
            return self.compute(sources, func, args, kwargs)
        self._contents[result.untyped_storage()] = elements
        return result


def _is_view(func: Any) -> bool:
    """Whether the result shows the same elements, in the same storage."""
    return (func.is_view and func is not _aten.view.dtype) or func is _aten._unsafe_view.default
