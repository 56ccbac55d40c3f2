"""Turning packed weights into plain ones: by one launch of a kernel, or eagerly where none can be built.

The kernel is our own even where bitsandbytes is installed. Theirs would need the scales in fp32, and a second pass
whenever the file's dtype is not the one to compute in.
"""

import functools

import torch
from torch import Tensor, nn

from precisionwrap.codegen import fusion, widening
from precisionwrap.internals import torch_private
from precisionwrap.packed.formats import RUN, Format


def widen(format: Format, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Write the bits of `format.unpack(codes, scales, out.dtype)` into the flat, contiguous `out`."""
    runs = scales.numel()
    if codes.numel() != runs * format.code_bytes or out.numel() != runs * RUN:
        raise ValueError(
            f"{codes.numel()} bytes and {runs} scales are not {out.numel()} {format.name} weights."
        )
    launch = None
    if runs and _can_launch_on(codes, scales, out) and not torch_private.compile_is_switched_off():
        launch = _kernel(format, scales.dtype, out.dtype, out.device)
    (launch or format.unpack_into)(codes, scales, out)


def _can_launch_on(codes: Tensor, scales: Tensor, out: Tensor) -> bool:
    """A kernel goes by addresses, so it would not notice a tensor that is fake, strided, elsewhere, or freed."""
    for tensor in (codes, scales, out):
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            return False
        if tensor.device != out.device or not tensor.is_contiguous():
            return False
        if not tensor.untyped_storage().nbytes():
            raise RuntimeError("A packed weight cannot be widened from, or into, memory that has been freed.")
    return scales.dtype in widening.DTYPES and out.dtype in widening.DTYPES


@functools.cache
def _kernel(
    format: Format, file_dtype: torch.dtype, out_dtype: torch.dtype, device: torch.device
) -> widening.Launch | None:
    try:
        if device.type == "cpu":
            launch = widening.native_kernel(format.levels, RUN, file_dtype, out_dtype)
        else:
            launch = widening.gpu_kernel(format.levels, RUN)
        try_out(launch, format, file_dtype, out_dtype, device)
    except Exception as error:  # compilers fail in many ways, and no tensor of the user's has been touched
        kernel = f"The kernel that widens {format.name} weights"
        fusion.warn_of_unbuilt(kernel, "they are widened eagerly: the same values", error, device)
        return None
    return launch


def try_out(
    launch: widening.Launch,
    format: Format,
    file_dtype: torch.dtype,
    out_dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Raise unless a newly built kernel gives the eager code's bits here. It costs a process one wait."""
    runs = 301  # so that every byte comes at many places of a run, and a GPU's last block is ragged
    codes = (torch.arange(runs * format.code_bytes, device="cpu") % 257).to(torch.uint8)
    scales = torch.logspace(-7, 4, runs, dtype=torch.float32, device="cpu").to(file_dtype)
    got = torch.empty(runs * RUN, dtype=out_dtype, device=device)
    launch(codes.to(device), scales.to(device), got)
    if not torch.equal(got.cpu(), format.unpack(codes, scales, out_dtype)):
        raise RuntimeError("its results differ from the eager code's")
