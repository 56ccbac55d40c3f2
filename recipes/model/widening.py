"""16-bit matrix products on a CPU that has no instructions for them.

There torch's bf16 and fp16 products take many times as long as fp32's. Widening the operands to fp32 is exact,
and torch adds up in fp32 as well. So an fp32 product, rounded once, is the same arithmetic but for the order of sums.

The CPU's kernels are replaced in torch's dispatcher, below autograd and autocast. So no other operation is slowed
down, and backward, recomputation and compiled code all get the same products.
"""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# Names in `torch.cpu.get_capabilities()`, for x86 and for ARM.
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_PRODUCTS = ("mm", "mm.out", "addmm", "addmm.out", "bmm", "bmm.out", "baddbmm", "baddbmm.out")
_ATTENTION_BACKWARD = "_scaled_dot_product_flash_attention_for_cpu_backward"  # Its forward is fast as it is.


def slow_dtypes(device: torch.device) -> set[torch.dtype]:
    """By the processor's features and not by timing, so that runs repeat."""
    if device.type != "cpu":
        return set()
    # Only oneDNN uses the instructions, and ATEN_CPU_CAPABILITY=avx2 rules them out.
    can_use = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() != "AVX2"
    features = torch.cpu.get_capabilities() if can_use else {}
    return {dtype for dtype, names in _INSTRUCTIONS.items() if not any(map(features.get, names))}


@contextmanager
def widened_products(dtypes: set[torch.dtype]) -> Iterator[None]:
    """Within this block, and on every thread, the CPU's products of these dtypes are computed in fp32."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in (*_PRODUCTS, _ATTENTION_BACKWARD) if dtypes else ():
                own_kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
                widen = _attention_backward if name == _ATTENTION_BACKWARD else _product
                library.impl(name, functools.partial(widen, own_kernel, dtypes), "CPU", with_keyset=True)
        yield
    finally:
        del library  # which gives torch its own kernels back


def _product(kernel: Any, dtypes: set[torch.dtype], keys: Any, *operands: Tensor, **options: Any) -> Tensor:
    left, right = operands[-2:]  # A bias may come before them.
    dtype, out = left.dtype, options.get("out")
    tensors = operands if out is None else (*operands, out)
    if dtype not in dtypes or any(tensor.dtype != dtype for tensor in tensors) or _is_one_token(left, right):
        return kernel.call_boxed(keys, *operands, **options)
    if out is not None:
        options["out"] = out.new_empty(0, dtype=torch.float32)
    product = kernel.call_boxed(keys, *(operand.float() for operand in operands), **options)
    return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)


def _is_one_token(left: Tensor, right: Tensor) -> bool:
    """A linear layer's product while generating. torch does it in less time than widening the weight takes."""
    return left.ndim == right.ndim == 2 and len(left) == 1 and right.stride(0) == 1


def _attention_backward(
    kernel: Any, dtypes: set[torch.dtype], keys: Any, *args: Any, **options: Any
) -> tuple[Tensor, ...]:
    dtype = args[0].dtype
    if dtype not in dtypes:
        return kernel.call_boxed(keys, *args, **options)
    wide_options = {name: _wide(value) for name, value in options.items()}
    gradients = kernel.call_boxed(keys, *map(_wide, args), **wide_options)
    return tuple(gradient.to(dtype) for gradient in gradients)


def _wide(value: object) -> object:
    return value.float() if isinstance(value, Tensor) else value
