"""Stepping a stock Adam, AdamW or SGD with our kernels. Its groups and its state stay where they were."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.numerics import fusion, kernels, noise, rounding
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard

Group = Mapping[str, Any]
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
SPAN = "exp_avg_span"  # the state key of what 8-bit first moments are relative to


def check_supported(optimizer: Optimizer, policy: Policy) -> None:
    rule = f"update: {policy.update}" if policy.update != "nearest" else "state_dtype"
    name = f"{type(optimizer).__module__}.{type(optimizer).__name__}"
    base = next((cls for cls in (Adam, SGD) if isinstance(optimizer, cls)), None)
    if base is None or not _steps_like(type(optimizer), base):
        raise PolicyError(
            f"The policy's {rule} works with torch's Adam, AdamW and SGD, but the optimizer is {name}. "
            "Use one of those, or a policy such as fp32_master, which takes any optimizer."
        )
    refused = dict.fromkeys(("differentiable", "capturable"), (rule, "fp32_master"))
    if policy.state_dtype == torch.int8:
        refused["amsgrad" if base is Adam else "momentum"] = ("state_dtype: int8", "bf16_sr")
    for option, (cause, way_out) in refused.items():
        if any(group.get(option) for group in optimizer.param_groups):
            raise PolicyError(
                f"The policy's {cause} cannot honour the optimizer's {option}. Turn it off, or use {way_out}."
            )


def _steps_like(cls: type, base: type) -> bool:
    # torch gives each optimizer class its own wrapper around an inherited `step`.
    return inspect.unwrap(cls.step) is inspect.unwrap(base.step)  # type: ignore[attr-defined]


def step(optimizer: Optimizer, policy: Policy, factors: Mapping[Shard, float]) -> None:
    """Update each shard in `factors`, whose gradient is read as multiplied by its factor."""
    kernel: Callable[..., None] = kernels.adam if isinstance(optimizer, Adam) else kernels.sgd
    shard_of = {id(shard.param): shard for shard in factors}
    limit = fusion.span_limit()
    scalars, keys, operands = [], [], []
    for group in optimizer.param_groups:
        group = {name: _number(value) for name, value in group.items()}
        for param in group["params"]:
            shard = shard_of.get(id(param))
            if shard is None or (grad := shard.grad) is None:
                continue
            state = optimizer.state[param]
            count = state["step"] = int(state.get("step", 0)) + 1
            factor = -factors[shard] if group["maximize"] else factors[shard]
            prepare = _prepare_adam if kernel is kernels.adam else _prepare_sgd
            numbers, moments = prepare(group, state, shard, policy)
            tensors = [shard.local, shard.hidden, grad, *(shard.flat(state[name]) for name in moments)]
            for start, stop in noise.spans(shard.start, shard.stop, limit):
                here = slice(start - shard.start, stop - shard.start)
                whole = stop - start == len(grad)
                scalars.append([factor, *numbers])
                keys.append(noise.key(policy.seed, count, shard.name, start))
                operands.append(tensors if whole else [t if t is None else t[here].data for t in tensors])
    if not operands:
        return
    # Two small uploads serve the whole step.
    device = next(iter(factors)).local.device
    scalar_rows = torch.tensor(scalars, dtype=torch.float32).to(device, non_blocking=True)
    key_rows = torch.tensor(keys, dtype=torch.int32).to(device, non_blocking=True)
    for row, key, tensors in zip(scalar_rows, key_rows, operands, strict=True):
        fusion.run_fused(kernel, device, row.data, key.data, policy.update != "nearest", *tensors)


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value


def _prepare_adam(
    group: Group, state: dict[str, Any], shard: Shard, policy: Policy
) -> tuple[list[float], list[str]]:
    (beta1, beta2), lr, decay, count = group["betas"], group["lr"], group["weight_decay"], state["step"]
    moments = list(MOMENTS[: 3 if group["amsgrad"] else 2])
    for name in moments:
        _ensure(state, name, shard, policy)
    if state["exp_avg"].dtype == torch.int8:
        state.setdefault(SPAN, rounding.ratio_span(beta1, beta2))
    l2, shrink = (0.0, lr * decay) if group["decoupled_weight_decay"] else (decay, 0.0)
    correction = 1 / math.sqrt(1 - beta2**count)
    rates = [1 - beta1, beta2, 1 - beta2]
    return [
        l2,
        shrink,
        lr / (1 - beta1**count),
        *rates,
        correction,
        group["eps"],
        state.get(SPAN, 1.0),
    ], moments


def _prepare_sgd(
    group: Group, state: dict[str, Any], shard: Shard, policy: Policy
) -> tuple[list[float], list[str]]:
    momentum, first = group["momentum"], state.get("momentum_buffer") is None
    if momentum:
        _ensure(state, "momentum_buffer", shard, policy)
    undamped = 1.0 if first else 1 - group["dampening"]
    mix = [1.0, momentum] if group["nesterov"] else [0.0, 1.0]
    return [group["weight_decay"], group["lr"], momentum, undamped, *mix], ["momentum_buffer"] * bool(
        momentum
    )


def _ensure(state: dict[str, Any], name: str, shard: Shard, policy: Policy) -> None:
    if state.get(name) is None:
        dtype = shard.plan.state_dtype
        zero = rounding.INT8_ZERO_V if dtype == torch.int8 and name == "exp_avg_sq" else 0
        state[name] = torch.full_like(shard.param, zero, dtype=dtype)
