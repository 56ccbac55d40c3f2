"""Turning packed weights into plain ones."""

from torch import Tensor

from precisionwrap.packed.formats import Format


def widen(format: Format, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Write the bits of `format.unpack(codes, scales, out.dtype)` into the flat, contiguous `out`."""
    format.unpack_into(codes, scales, out)
