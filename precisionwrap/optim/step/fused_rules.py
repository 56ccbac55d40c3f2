"""Update rules: for a stock optimizer, the kernel that takes its step, and the state and numbers it needs."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch.optim import Adam, Optimizer

from precisionwrap.numerics import kernels, rounding
from precisionwrap.optim.state import int8_moments
from precisionwrap.optim.state.layout import ParamGroup, State
from precisionwrap.shards.shard import Shard


class Update(NamedTuple):
    """What a kernel needs for one tensor, beside the weight and its gradient."""

    scalars: tuple[float, ...]
    moments: tuple[str, ...]  # keys of the state, in the kernel's order


class Rule(Protocol):
    kernel: Callable[..., None]
    not_in_int8: str  # the option that needs a moment which 8 bits cannot hold

    def prepare(self, group: ParamGroup, state: State, shard: Shard, factor: float) -> Update:
        """Create any state that is missing, and say how to update. The gradient is read times `factor`."""


class AdamRule:
    kernel: Callable[..., None] = staticmethod(kernels.adam)
    not_in_int8 = "amsgrad"

    def prepare(self, group: ParamGroup, state: State, shard: Shard, factor: float) -> Update:
        (beta1, beta2), lr, decay = group["betas"], group["lr"], group["weight_decay"]
        moments = (
            ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
        )
        for name in moments:
            _create(state, name, shard)
        old_span = span = 1.0
        if state["exp_avg"].dtype == torch.int8:
            span = int8_moments.next_span(state.get(int8_moments.SPAN), beta1, beta2)
            old_span, state[int8_moments.SPAN] = state.get(int8_moments.SPAN, span), span
        m_bias, root_bias = 1 - beta1 ** state["step"], math.sqrt(1 - beta2 ** state["step"])
        decoupled = group["decoupled_weight_decay"]
        scalars = kernels.AdamScalars(
            grad_factor=factor,
            per_unit=1.0,  # a gate brings both units
            old_unit=1.0,
            l2=0.0 if decoupled else decay,
            decay=lr * decay if decoupled else 0.0,
            step_size=lr / m_bias,
            one_minus_beta1=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            root_correction=1 / root_bias,
            eps=group["eps"],
            old_span=old_span,
            span=span,
            least_root=1 / span,
            least_lost_root=root_bias / m_bias,
        )
        return Update(scalars, moments)


class SgdRule:
    kernel: Callable[..., None] = staticmethod(kernels.sgd)
    not_in_int8 = "momentum"

    def prepare(self, group: ParamGroup, state: State, shard: Shard, factor: float) -> Update:
        momentum, nesterov = group["momentum"], group["nesterov"]
        first = state.get("momentum_buffer") is None  # torch does not dampen the first gradient
        moments = ("momentum_buffer",) if momentum else ()
        for name in moments:
            _create(state, name, shard)
        scalars = kernels.SgdScalars(
            grad_factor=factor,
            l2=group["weight_decay"],
            lr=group["lr"],
            momentum=momentum,
            one_minus_dampening=1.0 if first else 1 - group["dampening"],
            share_of_grad=1.0 if nesterov else 0.0,
            share_of_buffer=momentum if nesterov else 1.0,
        )
        return Update(scalars, moments)


def rule_for(optimizer: Optimizer) -> Rule:
    """For an optimizer that `has_kernel`."""
    return AdamRule() if isinstance(optimizer, Adam) else SgdRule()  # AdamW is a subclass of Adam


def _create(state: State, name: str, shard: Shard) -> None:
    if state.get(name) is None:
        dtype = shard.plan.state_dtype
        zero = rounding.INT8_ZERO_V if dtype == torch.int8 and name == "exp_avg_sq" else 0
        state[name] = torch.full_like(shard.param, zero, dtype=dtype)
