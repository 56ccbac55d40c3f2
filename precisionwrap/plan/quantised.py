"""Tensors that are in a format of their own, which a policy leaves alone."""

from torch import Tensor


def is_quantised(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.dtype.itemsize == 1 or is_opaque(tensor)


def is_opaque(tensor: Tensor) -> bool:
    # A subclass that only tags its parameter is plain. One that keeps its data in other tensors is not.
    return hasattr(tensor, "__tensor_flatten__")
