"""Choosing how an optimizer's step is carried out under a policy, or refusing it."""

from collections.abc import Iterable
from enum import Enum, auto

import torch
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.optim.guards import is_of_bitsandbytes
from precisionwrap.optim.step import fused_rules
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy, has_update_rule


class Method(Enum):
    STOCK = auto()  # its own step, on the parameters
    KERNEL = auto()  # our kernel, in place of its step
    PIECES = auto()  # its own step, on stand-ins for a bounded piece at a time
    WHOLE = auto()  # its own step, on a stand-in for each whole tensor


def method_for(optimizer: Optimizer, policy: Policy, tensors: Iterable[TensorPlan]) -> Method:
    """`tensors` are the trainable ones that it holds. Raises if the policy cannot be honoured."""
    name, kind = type(optimizer).__name__, granularity_of(optimizer)
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise PolicyError(
            "SparseAdam takes only sparse gradients, and a wrapped model's are dense. Use torch.optim.Adam."
        )
    setting = fused_rules.setting_of(policy) or ("reproducible" if policy.reproducible else None)
    if setting is None:
        return Method.WHOLE if kind is Granularity.PER_TENSOR else Method.STOCK

    plain = "fp32_master, without reproducible" if policy.reproducible else "fp32_master"
    if kind is Granularity.UNKNOWN:
        way_out = _way_out(optimizer, plain)
        raise PolicyError(f"The policy's {setting} cannot be honoured for {name}. {way_out}")
    for option in ("differentiable", "capturable"):
        fused_rules.refuse_option(optimizer, option, setting, way_out=plain)
    # The kernel rounds 16-bit moments without bias, which a policy with no update rule has not asked for.
    if fused_rules.find_rule(optimizer) and (has_update_rule(policy) or policy.param_dtype == torch.float32):
        fused_rules.rule_for(optimizer, policy)
        return Method.KERNEL
    refuse_int8(optimizer, tensors)
    return Method.PIECES if kind is Granularity.ELEMENTWISE else Method.WHOLE


def refuse_int8(optimizer: Optimizer, tensors: Iterable[TensorPlan]) -> None:
    """For an optimizer that our kernel does not stand for."""
    if any(tensor.state_dtype == torch.int8 for tensor in tensors):
        raise PolicyError(
            "The policy's state_dtype: int8 holds only the moments of torch's Adam and AdamW, and not "
            f"{type(optimizer).__name__}'s state. Set state_dtype: bfloat16, or use bf16_sr."
        )


def _way_out(optimizer: Optimizer, plain_policy: str) -> str:
    if is_of_bitsandbytes(optimizer):
        return (
            "bitsandbytes' optimizers round in their own way. Use torch.optim.AdamW, whose moments bf16_8bit holds "
            f'in 8 bits, or keep this one with backend="ddp" under {plain_policy}.'
        )
    if torchao.is_its_optimizer(optimizer):
        return (
            "torchao's optimizers round weights and moments in their own way. Use torch.optim.AdamW, whose "
            f"moments bf16_8bit holds in 8 bits, or keep this one under {plain_policy}."
        )
    return (
        "Its step would be taken a piece at a time, and it is not known what an update depends on. Set "
        "`optimizer.elementwise = True` if each element's depends on that element alone, or `optimizer.per_tensor "
        f"= True` if each tensor's depends on that tensor alone. Any optimizer works under {plain_policy}."
    )
