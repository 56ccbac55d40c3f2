"""What is known of torchao's float8 layers and low-bit optimizers."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.internals import torch_private


def convert_to_float8(model: nn.Module, linears: set[nn.Module], *, recipe: str, emulate: bool) -> None:
    """Replace these linear layers of the model with float8 ones, which follow torchao's recipe of that name."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The hardware needs the token count, an inner dimension in backward, to be a multiple of 16 too.
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, pad_inner_dim=True)
    convert_to_float8_training(model, module_filter_fn=lambda module, _: module in linears, config=config)
    if recipe != "tensorwise":
        # Without this, compiled row-wise scaling after an RMSNorm is known to end in NaN (pytorch/pytorch#150859).
        torch_private.compile_every_cast()


def is_its_optimizer(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torchao.")


def rounds_with_global_generator(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "bf16_stochastic_round", False))


def mend_moment_dtypes(optimizer: Any) -> None:
    """Have the optimizer make quantised moments as it would for an fp32 weight. They hold the same bytes.

    On FSDP2, those that it makes for a 16-bit weight disagree with themselves on their dtype, and the first
    step fails.
    """
    if make := getattr(optimizer, "_new_buffer", None):

        def new_buffer(param: Tensor, signed: bool) -> Tensor:
            buffer = make(param, signed)
            return buffer if buffer.dtype == param.dtype else make(param.to(buffer.dtype), signed)

        optimizer._new_buffer = new_buffer


def new_moment(optimizer: Any, param: Tensor, key: str) -> Tensor | None:
    """An empty moment that quantises what is copied into it, or `None` if the optimizer is not torchao's."""
    if not hasattr(optimizer, "_new_buffer"):
        return None
    return optimizer._new_buffer(param.detach(), key == "exp_avg")


def dequantised(moment: Tensor) -> Tensor:
    return moment.dequantize() if hasattr(moment, "block_size") else moment
