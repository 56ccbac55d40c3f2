"""Samples of each weight on both sides of an optimizer's step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from precisionwrap.backends import observe
from precisionwrap.diagnostics.records import Array, Sample
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.diagnostics.watch.inventory import Weight
from precisionwrap.policy import has_update_rule
from precisionwrap.policy.fields import dtype_name

Group = dict[str, Any]


def groups_of(optimizer: torch.optim.Optimizer) -> dict[int, Group]:
    return {id(param): group for group in optimizer.param_groups for param in group["params"]}


def sample_before(weights: dict[str, Weight], groups: dict[int, Group], divisor: float) -> dict[str, Sample]:
    """`divisor` takes the gradients back to how backward left them."""
    tensors: list[Tensor | None] = []
    for weight in weights.values():
        grad = weight.grad
        tensors += [weight.values(), weight.take(grad), None if grad is None else sampling.norm(grad)[None]]
    arrays = sampling.to_host(tensors)

    samples = {}
    for index, (name, weight) in enumerate(weights.items()):
        values, gradient, norm = arrays[3 * index : 3 * index + 3]
        if values is None:
            continue
        sample = samples[name] = Sample(values)
        if gradient is not None and norm is not None:
            sample.grad, sample.grad_norm = gradient / divisor, float(norm[0]) / divisor
            sample.summed_in, sample.strides = _summed_in(weight), _odd_strides(weight)
        if (group := groups.get(id(weight.param))) is not None:
            sample.lr = 1.0 if group.get("lr") is None else float(group["lr"])
    return samples


def sample_after(
    weights: dict[str, Weight], samples: dict[str, Sample], optimizer: torch.optim.Optimizer, clip: float
) -> None:
    """`clip` is the factor between the recorded gradients and those that the optimizer was given."""
    groups = groups_of(optimizer)
    held = {name: weights[name] for name, sample in samples.items() if sample.lr is not None}
    moments = {name: _moments(weight, optimizer) for name, weight in held.items()}
    arrays = sampling.to_host([t for name, weight in held.items() for t in (weight.values(), *moments[name])])
    for index, (name, weight) in enumerate(held.items()):
        sample, group = samples[name], groups[id(weight.param)]
        sample.after, first, second = arrays[3 * index : 3 * index + 3]
        if sample.grad is None or sample.lr is None:
            continue
        if first is not None and second is not None and "betas" in group:
            step = float(optimizer.state[weight.param].get("step", group.get("step", 1)))
            sample.intended = sample.lr * _adam_direction(first, second, group, max(step, 1))
            held_as, ours = moments[name][1], weight.policy and has_update_rule(weight.policy)
            if held_as is not None and held_as.dtype in sampling.HALVES and not ours:
                sample.moment, sample.moment_dtype = second, dtype_name(held_as.dtype)
                sample.beta2 = float(group["betas"][1])
        elif weight.param.dtype in sampling.HALVES:
            sample.intended = sample.lr * clip * sample.grad


def _moments(weight: Weight, optimizer: torch.optim.Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """Samples of Adam's moments, where they are plain tensors and some part of the update is in 16 bits."""
    state = optimizer.state.get(weight.param, {})
    first, second = state.get("exp_avg"), state.get("exp_avg_sq")
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and second.is_floating_point()):
        return None, None
    if weight.param.dtype not in sampling.HALVES and second.dtype not in sampling.HALVES:
        return None, None
    first, second = weight.piece.local(first), weight.piece.local(second)
    if first is None or second is None or not all(map(internals.is_readable, (first, second))):
        return None, None
    return weight.take(first), weight.take(second)


def _adam_direction(first: Array, second: Array, group: Group, step: float) -> Array:
    beta1, beta2 = (float(beta) for beta in group["betas"][:2])
    return first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + 1e-8)


def _summed_in(weight: Weight) -> str:
    assert weight.param.grad is not None
    wider = weight.policy.accumulate_dtype if weight.policy else None
    return dtype_name(wider or weight.param.grad.dtype)


def _odd_strides(weight: Weight) -> list[list[int]] | None:
    assert weight.param.grad is not None
    param, grad = observe.local_of(weight.param), observe.local_of(weight.param.grad)
    # The stride of an axis of length one is never used.
    odd = any(
        size > 1 and a != b for size, a, b in zip(param.shape, param.stride(), grad.stride(), strict=False)
    )
    return [list(param.stride()), list(grad.stride())] if odd else None
