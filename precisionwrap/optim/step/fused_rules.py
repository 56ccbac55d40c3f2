"""For torch's Adam and SGD: the kernel that takes the step, and the state and the numbers that it needs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from precisionwrap.numerics import kernels, rounding
from precisionwrap.optim.state import int8_moments
from precisionwrap.optim.state.layout import ParamGroup, State
from precisionwrap.shards.shard import Shard

Scalars = tuple[float, ...]


class Rule(ABC):
    """One group's options, as they are for one batch. Its tensors nearly always share their scalars."""

    kernel: ClassVar[Callable[..., None]]
    not_in_int8: ClassVar[str]  # the option that needs a moment which 8 bits cannot hold
    moments: tuple[str, ...]  # keys of the state, in the kernel's order

    def __init__(self, group: ParamGroup) -> None:
        self._sign = -1 if group["maximize"] else 1

    @abstractmethod
    def advance(self, state: State, shard: Shard, factor: float) -> Scalars:
        """Count a step, create any state that is missing, and say how to update by the gradient times `factor`."""

    def _count_and_create(self, state: State, shard: Shard) -> None:
        state["step"] = int(state.get("step", 0)) + 1
        for key in self.moments:
            if state.get(key) is None:
                dtype = shard.plan.state_dtype
                zero = rounding.INT8_ZERO_V if dtype == torch.int8 and key == "exp_avg_sq" else 0
                state[key] = torch.full_like(shard.param, zero, dtype=dtype)


class AdamRule(Rule):
    kernel = staticmethod(kernels.adam)
    not_in_int8 = "amsgrad"

    def __init__(self, group: ParamGroup) -> None:
        super().__init__(group)
        self.moments = ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))
        self.beta1, self.beta2 = map(_number, group["betas"])
        self._lr, self._eps, decay = (
            _number(group["lr"]),
            _number(group["eps"]),
            _number(group["weight_decay"]),
        )
        self.l2, self._decay = (0.0, self._lr * decay) if group["decoupled_weight_decay"] else (decay, 0.0)
        self.steady_span = int8_moments.steady_span(self.beta1, self.beta2)
        self._known: dict[tuple[float, ...], Scalars] = {}

    def advance(self, state: State, shard: Shard, factor: float) -> Scalars:
        self._count_and_create(state, shard)
        old_span = span = 1.0
        if state["exp_avg"].dtype == torch.int8:
            old_span = span = state.get(int8_moments.SPAN, self.steady_span)
            if span != self.steady_span:
                span = int8_moments.next_span(span, self.beta1, self.beta2)
            state[int8_moments.SPAN] = span
        own = state["step"], factor, old_span, span
        if own not in self._known:
            self._known[own] = self._scalars(*own)
        return self._known[own]

    def _scalars(self, step: int, factor: float, old_span: float, span: float) -> Scalars:
        m_bias, root_bias = 1 - self.beta1**step, math.sqrt(1 - self.beta2**step)
        return kernels.AdamScalars(
            grad_factor=self._sign * factor,
            per_unit=1.0,  # a gate brings both units
            old_unit=1.0,
            l2=self.l2,
            decay=self._decay,
            step_size=self._lr / m_bias,
            one_minus_beta1=1 - self.beta1,
            beta2=self.beta2,
            one_minus_beta2=1 - self.beta2,
            root_correction=1 / root_bias,
            eps=self._eps,
            old_span=old_span,
            span=span,
            least_root=1 / span,
            least_lost_root=root_bias / m_bias,
        )


class SgdRule(Rule):
    kernel = staticmethod(kernels.sgd)
    not_in_int8 = "momentum"

    def __init__(self, group: ParamGroup) -> None:
        super().__init__(group)
        momentum, nesterov = _number(group["momentum"]), group["nesterov"]
        self.moments = ("momentum_buffer",) if momentum else ()
        self._scalars = kernels.SgdScalars(
            grad_factor=1.0,
            l2=_number(group["weight_decay"]),
            lr=_number(group["lr"]),
            momentum=momentum,
            one_minus_dampening=1 - _number(group["dampening"]),
            share_of_grad=1.0 if nesterov else 0.0,
            share_of_buffer=momentum if nesterov else 1.0,
        )

    def advance(self, state: State, shard: Shard, factor: float) -> Scalars:
        scalars = self._scalars._replace(grad_factor=self._sign * factor)
        if state.get("momentum_buffer") is None:  # torch does not dampen the first gradient
            scalars = scalars._replace(one_minus_dampening=1.0)
        self._count_and_create(state, shard)
        return scalars


def rule_for(optimizer: Optimizer) -> type[Rule]:
    """For an optimizer that `has_kernel`."""
    return AdamRule if isinstance(optimizer, Adam) else SgdRule  # AdamW is a subclass of Adam


def _number(option: Any) -> float:
    return option.item() if isinstance(option, Tensor) else option
