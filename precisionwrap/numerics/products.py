"""Matrix products of 16-bit operands whose fp32 sums are returned as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionwrap.internals import versions

# A plain dict, which torch.compile reads as a constant. It would trace into a cached function.
_HAS_KERNEL: dict[tuple[str, torch.dtype], bool] = {}


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `torch.mm` takes `out_dtype` here. Ask once before compiling."""
    if (device.type, dtype) not in _HAS_KERNEL:
        operand = torch.zeros(8, 8, dtype=dtype, device=device)
        try:
            torch.mm(operand, operand, out_dtype=torch.float32)
            _HAS_KERNEL[device.type, dtype] = True
        except RuntimeError:
            _HAS_KERNEL[device.type, dtype] = False
    return _HAS_KERNEL[device.type, dtype]


def unrounded_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias` in fp32, from matrices of one dtype. For use outside autograd and autocast."""
    if left.dtype != torch.float32 and has_kernel(left.device, left.dtype):
        product = torch.mm(left, right, out_dtype=torch.float32)
    else:
        product = left.float() @ right.float()  # widening is exact, so this is the same arithmetic
    return product if bias is None else product.add_(bias)


def operand_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which a linear layer with this weight would multiply, if it were called now."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def unrounded_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without its last rounding. Its backward is `F.linear`'s, and costs the same."""
    dtype = operand_dtype(weight)
    if dtype == torch.float32:
        return F.linear(inputs, weight, bias)
    rows = inputs.to(dtype).reshape(-1, inputs.shape[-1])
    with torch.autocast(weight.device.type, enabled=False):
        output = _UnroundedLinear.apply(rows, weight.to(dtype), None if bias is None else bias.to(dtype))
    return output.view(*inputs.shape[:-1], len(weight))


class _UnroundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        to_rows, to_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if to_weight else None, weight if to_rows else None)
        ctx.dtype = weight.dtype
        return versions.function_output(unrounded_product(rows, weight.T, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        grad = grad.to(ctx.dtype)
        return (
            None if weight is None else grad @ weight,
            None if rows is None else grad.T @ rows,
            grad.sum(0) if ctx.needs_input_grad[2] else None,
        )
