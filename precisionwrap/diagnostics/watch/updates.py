"""Samples of each weight on both sides of an optimizer's step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precisionwrap.backends import observe
from precisionwrap.diagnostics.records import Sample
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.diagnostics.watch.inventory import Weight
from precisionwrap.policy import has_update_rule
from precisionwrap.policy.fields import dtype_name
from precisionwrap.reduce.micro_batches import held_aside_in

Group = dict[str, Any]


def groups_of(optimizer: torch.optim.Optimizer) -> dict[int, Group]:
    return {id(param): group for group in optimizer.param_groups for param in group["params"]}


class Look(NamedTuple):
    """A weight and its gradient just before an update. The tensors are still on the device."""

    values: Tensor | None
    grad: Tensor | None = None
    norm: Tensor | None = None
    summed_in: str | None = None
    strides: list[list[int]] | None = None


def look_at(weight: Weight) -> Look:
    if (grad := weight.grad) is None:
        return Look(weight.values())
    norm = sampling.norm(grad)[None]
    return Look(weight.values(), weight.take(grad), norm, _summed_in(weight), _odd_strides(weight))


def sample_before(
    weights: dict[str, Weight], groups: dict[int, Group], divisor: float, earlier: Mapping[int, Look]
) -> dict[str, Sample]:
    """`divisor` takes the gradients back to how backward left them. `earlier` is of those updated already."""
    looks = [earlier.get(id(weight.param)) or look_at(weight) for weight in weights.values()]
    arrays = sampling.to_host([tensor for look in looks for tensor in (look.values, look.grad, look.norm)])

    samples = {}
    for index, (name, weight) in enumerate(weights.items()):
        values, gradient, norm = arrays[3 * index : 3 * index + 3]
        if values is None:
            continue
        sample = samples[name] = Sample(values)
        if gradient is not None and norm is not None:
            sample.grad, sample.grad_norm = gradient / divisor, float(norm[0]) / divisor
            sample.summed_in, sample.strides = looks[index].summed_in, looks[index].strides
        if (group := groups.get(id(weight.param))) is not None:
            sample.lr = 1.0 if group.get("lr") is None else float(group["lr"])
    return samples


def sample_after(
    weights: dict[str, Weight], samples: dict[str, Sample], optimizer: torch.optim.Optimizer
) -> None:
    groups = groups_of(optimizer)
    held = {name: weights[name] for name, sample in samples.items() if sample.lr is not None}
    moments = {name: _half_moment(weight, optimizer) for name, weight in held.items()}
    arrays = sampling.to_host([t for name, weight in held.items() for t in (weight.values(), moments[name])])
    for index, (name, weight) in enumerate(held.items()):
        sample, group = samples[name], groups[id(weight.param)]
        sample.after, values = arrays[2 * index : 2 * index + 2]
        if (moment := moments[name]) is not None and "betas" in group:
            sample.moment, sample.moment_dtype = values, dtype_name(moment.dtype)
            sample.beta2 = float(group["betas"][1])


def _half_moment(weight: Weight, optimizer: torch.optim.Optimizer) -> Tensor | None:
    """Samples of Adam's second moment, if the optimizer itself holds it in a plain 16-bit tensor."""
    if weight.policy is not None and has_update_rule(weight.policy):
        return None
    moment = optimizer.state.get(weight.param, {}).get("exp_avg_sq")
    if not isinstance(moment, Tensor) or moment.dtype not in sampling.HALVES:
        return None
    local = weight.piece.local(moment)
    return weight.take(local) if local is not None and internals.is_readable(local) else None


def _summed_in(weight: Weight) -> str:
    assert weight.param.grad is not None
    wider = held_aside_in(weight.shard.plan, weight.policy) if weight.shard and weight.policy else None
    return dtype_name(wider or weight.param.grad.dtype)


def _odd_strides(weight: Weight) -> list[list[int]] | None:
    assert weight.param.grad is not None
    param, grad = observe.local_of(weight.param), observe.local_of(weight.param.grad)
    # The stride of an axis of length one is never used.
    odd = any(
        size > 1 and a != b for size, a, b in zip(param.shape, param.stride(), grad.stride(), strict=False)
    )
    return [list(param.stride()), list(grad.stride())] if odd else None
