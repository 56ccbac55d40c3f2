"""From gradients' norms to the numbers on the device that bound, skip and rescale their tensors' updates.

Each function takes vectors with an element for each tensor. Under `update_in_backward` they run for every unit, so
`fusion.per_element` makes one kernel of each. Norms are fp64 where the device has it.
"""

import math

import torch
from torch import Tensor

_FP32_MAX = torch.finfo(torch.float32).max
_EXPONENT = 0xFF << 23  # of an fp32 number
_MEAN_RATE = 0.1  # at which a running mean follows the bounded norm
_LARGEST_WEIGHT = 64.0  # stands in for the weights' norm, where Adam adds their decay to the gradient
_FASTEST_FALL = 2.0**-10  # of a size in one step, which keeps the old moments finite in the new unit


def skip(norms: Tensor) -> tuple[Tensor, Tensor]:
    """Gates that are 1, or NaN for a norm that is not finite, and the norms behind them."""
    gates = (norms - norms + 1).float()
    return gates, norms * gates.to(norms.dtype)


def bound(norms: Tensor, means: Tensor, limit: Tensor, is_adaptive: Tensor) -> tuple[Tensor, ...]:
    """`clip.max_growth`, as `optim/step/growth.py` describes it. A norm that is zero or not finite changes nothing.

    Returns the gates, the norms behind them, the new `means`, and the factor that bounds each tensor's first
    gradient, if this is its second and its optimizer `is_adaptive`.
    """
    signed = means.to(norms.dtype)
    counts = _is_finite(norms) & (norms > 0)

    is_second = counts & (signed < 0) & (is_adaptive > 0)
    exact = torch.where(is_second, (norms * limit / -signed).clamp(2.0**-100, 1), 1.0)
    for_first = (_power_of_two_below(exact) * 2).clamp(2.0**-60, 1)  # a power of two rounds no moment again
    mean = signed.abs() * for_first.to(norms.dtype)

    is_first = mean == 0
    bounded = torch.where(is_first, norms, norms.clamp(max=mean * limit))
    moved = torch.where(is_first, -bounded, mean + (bounded - mean) * _MEAN_RATE)
    new_means = torch.where(counts, moved, signed).clamp(-_FP32_MAX, _FP32_MAX).float()
    gates = torch.where(counts, bounded / norms, 1.0).float()
    return gates, norms * gates.to(norms.dtype), new_means, for_first


def bound_or_skip(norms: Tensor, means: Tensor, limit: Tensor, is_adaptive: Tensor) -> tuple[Tensor, ...]:
    """`bound`, with the gate and the norm NaN where the norm is not finite."""
    gates, bounded, *rest = bound(norms, means, limit, is_adaptive)
    is_finite = _is_finite(norms)
    return torch.where(is_finite, gates, math.nan), torch.where(is_finite, bounded, math.nan), *rest


def advance_sizes(norms: Tensor, sizes: Tensor, beta2: Tensor, l2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Take one step's norms into the sizes of 8-bit moments. A norm that is NaN leaves its size as it was.

    Returns the new sizes, the reciprocals of their units, and the old units in the new ones.
    """
    old, added = sizes.to(norms.dtype), norms + l2 * _LARGEST_WEIGHT
    new = (old * old * beta2 + added * added * (1 - beta2)).sqrt().float()
    new = torch.where(norms == norms, new.clamp(min=sizes * _FASTEST_FALL).clamp(max=_FP32_MAX), sizes)
    unit = unit_of(new)
    return new, 1 / unit, unit_of(sizes) / unit


def unit_of(size: Tensor) -> Tensor:
    """The unit in which a size lies between 32 and 64. Codes reach 240, which leaves room for rounding noise."""
    return _power_of_two_below(size.clamp(min=2.0**-80)) / 32


def _power_of_two_below(x: Tensor) -> Tensor:
    """The largest that is not above `x`, in fp32, in whose normal range `x` lies."""
    power = (x.float().view(torch.int32) & _EXPONENT).view(torch.float32)
    return torch.where(
        power.to(x.dtype) > x, power * 0.5, power
    )  # an fp64 number may have been rounded up to it


def _is_finite(x: Tensor) -> Tensor:
    return x - x == 0
