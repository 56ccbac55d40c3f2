"""One elementwise update for Adam and one for SGD, computed in fp32 and rounded once into each tensor.

This eager code is the one source: `trace` records it, and the C and Triton kernels are written from the record.
Every option is one of the scalars `s`, so a new rate, step or option builds nothing anew.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from precisionwrap.numerics import rounding

Noise = tuple[Tensor, Tensor, Tensor]
_TINY = torch.finfo(torch.float32).tiny


# A rule fills these with floats, and a kernel is given them in fp32.
class AdamScalars(NamedTuple):
    grad_factor: Any  # unscales and clips
    per_unit: Any  # only for 8-bit moments: the reciprocal of the unit that they are to be held in
    old_unit: Any  # and the unit that they have been held in, in the new one
    l2: Any  # Adam's weight decay, which is added to the gradient
    decay: Any  # AdamW's, times the rate
    step_size: Any  # the rate, with the first moment's bias correction
    one_minus_beta1: Any
    beta2: Any
    one_minus_beta2: Any
    root_correction: Any  # the bias correction of sqrt(v)
    eps: Any
    # Only 8-bit moments use the rest.
    old_span: Any  # the largest |m| / sqrt(v) that they have held
    span: Any  # and that they are to hold
    least_root: Any  # the least sqrt(v) / |m| that a step divides by
    least_lost_root: Any  # the same where v was rounded to zero: it keeps the step within the rate


class SgdScalars(NamedTuple):
    grad_factor: Any
    l2: Any
    lr: Any
    momentum: Any
    one_minus_dampening: Any
    share_of_grad: Any  # the step is a mix of the gradient and the buffer, which covers Nesterov's
    share_of_buffer: Any


class StoreScalars(NamedTuple):
    unused: Any = 1.0  # every kernel has a first scalar


def adam(
    s: AdamScalars, noise: Noise, unbiased: bool, weight: Tensor, hidden: Tensor | None, grad: Tensor,
    exp_avg: Tensor, exp_avg_sq: Tensor, max_exp_avg_sq: Tensor | None = None,
) -> None:  # fmt: skip
    w_noise, m_noise, v_noise = noise
    w = rounding.widen(weight, hidden)
    g = grad.float() * s.grad_factor + s.l2 * w
    is_int8 = exp_avg.dtype == torch.int8
    if is_int8:  # Adam's step is a ratio, so it is the same in any unit
        m, v = rounding.from_int8_moments(exp_avg, exp_avg_sq, s.old_span)
        least_root = torch.where((v == 0) & (m != 0), s.least_lost_root, s.least_root)
        g, m, v = g * s.per_unit, m * s.old_unit, v * (s.old_unit * s.old_unit)
        eps = (s.eps * s.per_unit).clamp(min=_TINY)  # both moments can round to zero
    else:
        m, v, eps = exp_avg.float(), exp_avg_sq.float(), s.eps

    m = m + (g - m) * s.one_minus_beta1
    v = largest = v * s.beta2 + g * g * s.one_minus_beta2
    if max_exp_avg_sq is not None:
        largest = torch.maximum(max_exp_avg_sq.float(), v)
        _write(max_exp_avg_sq, largest, v_noise)
    root = rounding.sqrt(largest)
    if is_int8:  # v can vanish or saturate while m survives, and then only eps would bound the step
        floor = m.abs() * least_root
        root = torch.where(root < floor, floor, root)
    change = s.decay * w + s.step_size * m / (root * s.root_correction + eps)
    _write_weight(weight, hidden, w - change, w_noise, unbiased)

    if is_int8:
        m, v = rounding.to_int8_moments(m, v, s.span, m_noise, v_noise)
    _write(exp_avg, m, m_noise)
    _write(exp_avg_sq, v, v_noise)


def sgd(
    s: SgdScalars, noise: Noise, unbiased: bool, weight: Tensor, hidden: Tensor | None, grad: Tensor,
    momentum_buffer: Tensor | None = None,
) -> None:  # fmt: skip
    w_noise, b_noise, _ = noise
    w = rounding.widen(weight, hidden)
    g = grad.float() * s.grad_factor + s.l2 * w
    if momentum_buffer is not None:
        buffer = momentum_buffer.float() * s.momentum + g * s.one_minus_dampening
        _write(momentum_buffer, buffer, b_noise)
        g = g * s.share_of_grad + buffer * s.share_of_buffer
    _write_weight(weight, hidden, w - s.lr * g, w_noise, unbiased)


def store(
    s: StoreScalars, noise: Noise, unbiased: bool, target: Tensor, hidden: Tensor | None, value: Tensor
) -> None:
    """Round an fp32 value that another optimizer has computed into a weight, or into a moment."""
    _write_weight(target, hidden, value.float(), noise[0], unbiased)


def _write(target: Tensor, value: Tensor, noise: Tensor) -> None:
    if target.dtype == torch.bfloat16:
        _write_high_bits(target, rounding.to_bf16(value, noise))
    else:
        target.copy_(value)


def _write_high_bits(target: Tensor, rounded: Tensor) -> None:
    """Store an fp32 value that bf16 holds exactly. A plain copy would spend time on rounding it again."""
    target.view(torch.int16).copy_(rounded.view(torch.int32) >> 16)


def _write_weight(
    weight: Tensor, hidden: Tensor | None, value: Tensor, noise: Tensor, unbiased: bool
) -> None:
    if hidden is not None:
        value, low = rounding.to_master24(value, noise)
        hidden.copy_(low)
        _write_high_bits(weight, value)
    elif unbiased:
        _write(weight, value, noise)
    else:
        weight.copy_(value)
