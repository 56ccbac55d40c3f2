"""The range of Adam's 8-bit moments, which follows each tensor's gradients.

`sqrt(v)` is coded in a *unit*, a power of two, and `m` as a share of the *span*, the most that `|m| / sqrt(v)`
can be. Both are one number for the whole tensor, so any sharding gives the same bits.

The unit comes from the tensor's *size*: the root of Adam's own running mean, taken of the squared norm. No
element's `sqrt(v)` can exceed that. It stays on the device, since `update_in_backward` cannot read a norm.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from precisionwrap.codegen import fusion
from precisionwrap.numerics import gates, rounding
from precisionwrap.optim.state.layout import SIZE, ParamGroup, State
from precisionwrap.ranks.devices import constant

SPAN = "exp_avg_span"  # this and `SIZE` are keys of the optimizer's state
_WIDEST_SPAN = 64.0
_ROOM = 1.25  # for the rounding of v
_SIZE_OF_UNIT_ONE = 63.0  # state from before format 3 has no size, and its unit is 1


def steady_span(beta1: float, beta2: float) -> float:
    """The span under betas that never change, by Cauchy-Schwarz."""
    headroom = (1 - beta2) * (1 - beta1**2 / beta2) if beta2 else 0
    return min(_WIDEST_SPAN, _ROOM * (1 - beta1) / headroom**0.5) if headroom > 0 else _WIDEST_SPAN


def next_span(span: float | None, beta1: float, beta2: float) -> float:
    """The span after one more step. What earlier betas have left in the moments fades, as the moments do."""
    steady = steady_span(beta1, beta2)
    if span is None or span <= steady * 1.001 or steady == _WIDEST_SPAN:
        return steady
    return math.sqrt(span**2 * beta1**2 / beta2 + (_ROOM * (1 - beta1)) ** 2 / (1 - beta2))


def advance(
    states: Sequence[State], beta2: Sequence[float], l2: Sequence[float], norms: Tensor
) -> list[Tensor]:
    """Take one step's gradient norms into the sizes. `l2` is the weight decay that is added to each gradient.

    Returns the reciprocal of each tensor's new unit, and its old unit in the new one.
    """
    device = norms.device
    old = torch.stack([size_in(state, device) for state in states])
    options = (constant(tuple(values), norms.dtype, device) for values in (beta2, l2))
    new, *units = fusion.per_element(gates.advance_sizes, norms, old, *options)
    for state, size in zip(states, new.unbind(), strict=True):
        state[SIZE] = size
    return units


def size_in(state: Mapping[str, object], device: torch.device) -> Tensor:
    size = state.get(SIZE)
    if isinstance(size, Tensor):
        return size
    return torch.full((), _SIZE_OF_UNIT_ONE if SPAN in state else 0.0, dtype=torch.float32, device=device)


def decode(m_codes: Tensor, v_codes: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """Both moments in fp32. The size and the span are taken out of `state`."""
    unit = gates.unit_of(size_in(state, m_codes.device).to(m_codes.device))
    state.pop(SIZE, None)
    m, v = rounding.from_int8_moments(m_codes, v_codes, torch.tensor(state.pop(SPAN)))
    return m * unit, v * unit * unit


def encode(
    m: Tensor, v: Tensor, largest_v: Tensor, group: ParamGroup, state: State, noise: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The reverse of `decode`, for a range of a tensor. `largest_v` is that of the whole tensor."""
    state[SPAN], state[SIZE] = steady_span(*map(float, group["betas"])), largest_v.float().sqrt()
    unit = gates.unit_of(state[SIZE]).to(m.device)
    m, v = m.float() / unit, v.float() / unit / unit
    return rounding.to_int8_moments(m, v, torch.tensor(state[SPAN]), noise[0], noise[1])
