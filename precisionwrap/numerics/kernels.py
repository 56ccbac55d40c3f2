"""One elementwise update for Adam and one for SGD, computed in fp32 and rounded once into each tensor.

Every option is a number in `scalars`, so a new rate, step or option never recompiles.
"""

import torch
from torch import Tensor

from precisionwrap.numerics import noise, rounding


def adam(
    scalars: Tensor, key: Tensor, unbiased: bool, weight: Tensor, hidden: Tensor | None, grad: Tensor,
    exp_avg: Tensor, exp_avg_sq: Tensor, max_exp_avg_sq: Tensor | None = None,
) -> None:  # fmt: skip
    factor, l2, decay, step_size, rate1, beta2, rate2, correction, eps, span = (scalars[i] for i in range(10))
    w_noise, m_noise, v_noise = noise.draw(key, weight.numel())
    w = _read(weight, hidden)
    g = grad.float() * factor + l2 * w
    is_int8 = exp_avg.dtype == torch.int8
    m, v = (
        rounding.from_int8_moments(exp_avg, exp_avg_sq, span)
        if is_int8
        else (exp_avg.float(), exp_avg_sq.float())
    )

    m = m + (g - m) * rate1
    v = largest = v * beta2 + g * g * rate2
    if max_exp_avg_sq is not None:
        largest = torch.maximum(max_exp_avg_sq.float(), v)
        _write(max_exp_avg_sq, largest, v_noise)
    change = decay * w + step_size * m / (largest.sqrt() * correction + eps)
    _write_weight(weight, hidden, w - change, w_noise, unbiased)

    if is_int8:
        m, v = rounding.to_int8_moments(m, v, span, m_noise, v_noise)
    _write(exp_avg, m, m_noise)
    _write(exp_avg_sq, v, v_noise)


def sgd(
    scalars: Tensor, key: Tensor, unbiased: bool, weight: Tensor, hidden: Tensor | None, grad: Tensor,
    momentum_buffer: Tensor | None = None,
) -> None:  # fmt: skip
    factor, l2, lr, momentum, undamped, of_grad, of_buffer = (scalars[i] for i in range(7))
    w_noise, b_noise, _ = noise.draw(key, weight.numel())
    w = _read(weight, hidden)
    g = grad.float() * factor + l2 * w
    if momentum_buffer is not None:
        buffer = momentum_buffer.float() * momentum + g * undamped
        _write(momentum_buffer, buffer, b_noise)
        g = g * of_grad + buffer * of_buffer
    _write_weight(weight, hidden, w - lr * g, w_noise, unbiased)


def _read(weight: Tensor, hidden: Tensor | None) -> Tensor:
    return weight.float() if hidden is None else rounding.from_master24(weight, hidden)


def _write(target: Tensor, value: Tensor, noise: Tensor) -> None:
    target.copy_(rounding.to_bf16(value, noise) if target.dtype == torch.bfloat16 else value)


def _write_weight(
    weight: Tensor, hidden: Tensor | None, value: Tensor, noise: Tensor, unbiased: bool
) -> None:
    if hidden is not None:
        value, low = rounding.to_master24(value, noise)
        hidden.copy_(low)
        weight.copy_(value)
    elif unbiased:
        _write(weight, value, noise)
    else:
        weight.copy_(value)
