"""One parameter's saved optimizer state, brought into this run's dtypes, devices and shards.

Checkpoints and state dicts of every format load through `restored`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import CheckpointError
from precisionwrap.internals.nested import map_tensors
from precisionwrap.model_libraries import torchao
from precisionwrap.numerics import noise
from precisionwrap.optim.granularity import has_kernel
from precisionwrap.optim.state import int8_moments
from precisionwrap.optim.state.layout import (
    HOST_COUNTERS,
    KERNEL_MOMENTS,
    ParamGroup,
    State,
    as_stored,
    is_device_tensor,
    moment_dtype,
)
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

Conversions = set[tuple[str, torch.dtype, torch.dtype]]  # what was converted, from which dtype and to which


@dataclass
class Saved:
    """One parameter's state, as a checkpoint or a state dict gives it."""

    moments: dict[str, Tensor]  # this rank's range of each, flat
    rest: State
    # The largest element of the whole tensor's `exp_avg_sq`, from which all ranks choose one 8-bit unit.
    largest_v: Callable[[], Tensor]
    converted: Conversions = field(default_factory=set)


def require_room(shard: Shard, options: ParamGroup) -> None:
    if shard.plan.state_dtype == torch.int8 and (options.get("amsgrad") or options.get("momentum")):
        raise CheckpointError("8-bit state cannot hold the saved amsgrad or momentum. Use bf16_sr.")


def restored(saved: Saved, optimizer: Optimizer, group: ParamGroup, runtime: Runtime, shard: Shard) -> State:
    """What `optimizer.state` should hold for the shard."""
    rest = {key: _placed(key, value, optimizer, group, runtime, shard) for key, value in saved.rest.items()}
    moments = _converted(saved, rest, group, runtime, shard)
    return as_stored(rest, shard) | {key: _like(shard, optimizer, key, flat) for key, flat in moments.items()}


def _placed(
    key: str, value: Any, optimizer: Optimizer, group: ParamGroup, runtime: Runtime, shard: Shard
) -> Any:
    """State other than a moment, in the form and on the device where this run keeps it."""
    has_rule = has_update_rule(runtime.policy)
    if key == "step" and has_rule and has_kernel(optimizer):
        return int(value)
    if key == "step" and "fused" in group:  # torch's own, which counts in a tensor
        value = torch.tensor(float(value))
    if key in HOST_COUNTERS and not (group.get("fused") or group.get("capturable")):
        return map_tensors(lambda tensor: tensor.to("cpu", copy=True), value)
    if isinstance(optimizer, torch.optim.Adafactor) and is_device_tensor(value):
        # Its factors must have the dtype of the weight that it sees.
        value = value.to(torch.float32 if has_rule else shard.plan.storage)
    return map_tensors(lambda tensor: tensor.to(runtime.device, copy=True), value)


def _converted(
    saved: Saved, rest: State, group: ParamGroup, runtime: Runtime, shard: Shard
) -> dict[str, Tensor]:
    """The moments in this policy's dtype. `rest` gains or loses what 8-bit ones need beside them."""
    policy, dtype, moments = runtime.policy, shard.plan.state_dtype, dict(saved.moments)
    wanted = {
        key: moment_dtype(key, group, shard.plan) if has_update_rule(policy) else dtype for key in moments
    }
    keys = [
        key
        for key, value in moments.items()
        if value.dtype != wanted[key] and (key in KERNEL_MOMENTS or value.is_floating_point())
    ]
    if not keys:
        return moments
    saved.converted.update(("moments", moments[key].dtype, wanted[key]) for key in keys)
    if int8_moments.SPAN in rest:
        pair = int8_moments.decode(moments["exp_avg"], moments["exp_avg_sq"], rest)
        moments["exp_avg"], moments["exp_avg_sq"] = pair
    if dtype == torch.int8:
        m, v = moments["exp_avg"], moments["exp_avg_sq"]
        key = torch.tensor(
            noise.key(policy.seed, -1, shard.name, shard.start), dtype=torch.int32, device=m.device
        )
        largest = saved.largest_v().to(runtime.device)
        pair = int8_moments.encode(m, v, largest, group, rest, noise.draw(key, len(m)))
        moments["exp_avg"], moments["exp_avg_sq"] = pair
    return moments | {key: moments[key].to(wanted[key]) for key in keys}


def _like(shard: Shard, optimizer: Optimizer, key: str, values: Tensor) -> Tensor:
    """State of the kind that the optimizer itself would make for this parameter."""
    tensor = torchao.new_moment(optimizer, shard.param, key)
    if tensor is None:
        tensor = torch.empty_like(shard.param, dtype=values.dtype)
    local = shard.unwrap(tensor)
    local.copy_(values.view(local.shape).to(local.device))
    return tensor
