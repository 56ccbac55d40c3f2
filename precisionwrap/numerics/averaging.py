"""The kernels of a moving average. Like those in `kernels`, they are eager code that `fusion` runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from precisionwrap.numerics import rounding
from precisionwrap.numerics.kernels import Noise


class Scalars(NamedTuple):
    rate: Any  # the share of the way to the source that the target moves: 1 - decay


def move(
    s: Scalars, noise: Noise, unbiased: bool, target: Tensor, target_hidden: Tensor | None,
    source: Tensor, source_hidden: Tensor | None,
) -> None:  # fmt: skip
    """Move `target` towards `source`, and round without bias. At a rate of 1 this is a copy, whatever was there.

    An average follows a weight this way, and a weight takes on its average.
    """
    old, new = rounding.widen(target, target_hidden), rounding.widen(source, source_hidden)
    value = torch.where(s.rate < 1, _add(old, (new - old) * s.rate, noise[1]), new)
    if target_hidden is not None:
        value, low = rounding.to_master24(value, noise[0])
        target_hidden.copy_(low)
    elif target.dtype == torch.bfloat16:
        value = rounding.to_bf16(value, noise[0])
    elif target.dtype == torch.float16:
        value = rounding.to_fp16(value, noise[0])
    target.copy_(value)


def _add(large: Tensor, small: Tensor, noise: Tensor) -> Tensor:
    """One of the two fp32 neighbours of the sum, the nearer the likelier.

    Even fp32 would stall: at a decay of 0.9999, a plain sum ignores a weight within 0.03% of its average.
    """
    total = large + small
    lost = small - (total - large)
    bits = total.view(torch.int32)
    neighbour = torch.where((lost > 0) == (total > 0), bits + 1, bits - 1).view(torch.float32)
    uniform = (noise.float() + 0.5) * 2**-16
    return torch.where(uniform * (neighbour - total).abs() < lost.abs(), neighbour, total)
