"""Choosing the `Stepper` that carries out an optimizer's step under a policy, or refusing the optimizer."""

from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.granularity import Granularity, granularity_of, has_kernel
from precisionwrap.optim.guards import is_of_bitsandbytes, update_rule_setting
from precisionwrap.optim.step.chunked import ChunkedStepper
from precisionwrap.optim.step.fused import FusedStepper
from precisionwrap.optim.step.fused_rules import rule_for
from precisionwrap.optim.step.stepper import Stepper
from precisionwrap.optim.step.stock import StockStepper
from precisionwrap.optim.step.whole_tensor import WholeTensorStepper
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy, has_update_rule


def stepper_class(optimizer: Optimizer, policy: Policy, tensors: Iterable[TensorPlan]) -> type[Stepper]:
    """`tensors` are the trainable ones that it holds. Raises if the policy cannot be honoured."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise PolicyError(
            "SparseAdam takes only sparse gradients, and a wrapped model's are dense. Use torch.optim.Adam."
        )
    granularity, setting = granularity_of(optimizer), _setting_that_cuts_the_step(policy)
    if setting is None:
        return WholeTensorStepper if granularity is Granularity.PER_TENSOR else StockStepper
    if granularity is Granularity.UNKNOWN:
        way_out = _way_out(optimizer, _plain_policy(policy))
        raise PolicyError(
            f"The policy's {setting} cannot be honoured for {type(optimizer).__name__}. {way_out}"
        )
    refuse_options(optimizer, policy)
    # The kernel rounds 16-bit moments without bias, which a policy with no update rule has not asked for.
    if has_kernel(optimizer) and (has_update_rule(policy) or policy.param_dtype == torch.float32):
        return FusedStepper
    refuse_int8(optimizer, tensors)
    return ChunkedStepper if granularity is Granularity.ELEMENTWISE else WholeTensorStepper


def refuse_options(optimizer: Optimizer, policy: Policy) -> None:
    """Raise if a group has an option that the policy cannot honour. A script may set one at any time."""
    if (setting := _setting_that_cuts_the_step(policy)) is None:
        return
    for option in ("differentiable", "capturable"):
        _refuse_option(optimizer, option, setting, way_out=_plain_policy(policy))
    if policy.state_dtype == torch.int8 and has_kernel(optimizer):
        _refuse_option(optimizer, rule_for(optimizer).not_in_int8, "state_dtype: int8", way_out="bf16_sr")


def refuse_int8(optimizer: Optimizer, tensors: Iterable[TensorPlan]) -> None:
    """For an optimizer that our kernel does not stand for."""
    if any(tensor.state_dtype == torch.int8 for tensor in tensors):
        raise PolicyError(
            "The policy's state_dtype: int8 holds only the moments of torch's Adam and AdamW, and not "
            f"{type(optimizer).__name__}'s state. Set state_dtype: bfloat16, or use bf16_sr."
        )


def _refuse_option(optimizer: Optimizer, option: str, setting: str, way_out: str) -> None:
    if any(group.get(option) for group in optimizer.param_groups):
        raise PolicyError(
            f"The policy's {setting} cannot honour the optimizer's {option}. Turn it off, or use {way_out}."
        )


def _setting_that_cuts_the_step(policy: Policy) -> str | None:
    """Why the optimizer cannot simply step the parameters, as a message names it."""
    return update_rule_setting(policy) or ("reproducible" if policy.reproducible else None)


def _plain_policy(policy: Policy) -> str:
    return "fp32_master, without reproducible" if policy.reproducible else "fp32_master"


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
