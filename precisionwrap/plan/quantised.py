"""Tensors that are in a format of their own, which a policy leaves alone."""

import torch
from torch import Tensor, nn

from precisionwrap.internals import torch_private


def is_quantised(tensor: Tensor) -> bool:
    # bitsandbytes can pack its codes into a tensor of any dtype, and marks it with the state that unpacks them.
    is_packed = hasattr(tensor, "quant_state")
    return is_packed or not tensor.is_floating_point() or tensor.dtype.itemsize == 1 or is_opaque(tensor)


def is_opaque(tensor: Tensor) -> bool:
    # A subclass that only tags its parameter is plain. One that keeps its data in other tensors is not.
    return hasattr(tensor, "__tensor_flatten__")


def is_scale(tensor: Tensor, module: nn.Module, name: str) -> bool:
    """Whether it is a frozen scale or offset of the module's quantised weight, as in GPTQ's and fp8's layers.

    Their kernels expect its dtype, and rounding it would change the weight.
    """
    if tensor.requires_grad or name == "bias":
        return False
    own = {**torch_private.parameters_of(module), **torch_private.buffers_of(module)}
    return any(
        "weight" in key and isinstance(other, Tensor) and other.dtype != torch.bool and is_quantised(other)
        for key, other in own.items()
    )
