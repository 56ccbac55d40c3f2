"""An optimizer's state for one parameter: moments, which are sharded as the weight is, and the rest.

A moment is any tensor with a value for each element. The rest, such as a step count or Adafactor's factors,
is whole on every rank.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.plan.plan import TensorPlan
from precisionwrap.shards.shard import Shard

ParamGroup = Mapping[str, Any]
State = dict[str, Any]

# The moments of torch's Adam and SGD, which the fused kernels update.
KERNEL_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
# State that torch keeps as one number for each parameter, which on a scalar parameter would look elementwise.
HOST_COUNTERS = ("step", "mu_product")
SIZE = "exp_avg_sq_size"  # of 8-bit moments
_COUNTERS = (*HOST_COUNTERS, "eta", "mu", SIZE)


def is_moment(key: str, value: Any, like: Tensor | torch.Size) -> bool:
    shape = like.shape if isinstance(like, Tensor) else like
    return isinstance(value, Tensor) and value.shape == shape and key not in _COUNTERS


def is_device_tensor(value: Any) -> bool:
    """Whether it is a tensor, and not one of the numbers that optimizers keep on the host as tensors."""
    return isinstance(value, Tensor) and (value.ndim > 0 or not value.is_cpu)


def moment_dtype(key: str, group: ParamGroup, plan: TensorPlan) -> torch.dtype:
    """How a floating-point moment is stored under an update rule."""
    # Centred RMSprop takes the root of the difference of these two. Rounded apart, it could be negative.
    if group.get("centered") and key in ("square_avg", "grad_avg"):
        return torch.float32
    return plan.state_dtype


def split(state: Mapping[str, Any], shard: Shard) -> tuple[dict[str, Tensor], State]:
    """The moments as they are stored, and the rest."""
    moments = {key: value for key, value in state.items() if is_moment(key, value, shard.param)}
    rest = {key: value for key, value in state.items() if key not in moments}
    if shard.param.shape != shard.shape:
        rest = {key: value[0] if _is_nested(value) else value for key, value in rest.items()}
    return moments, rest


def as_stored(rest: State, shard: Shard) -> State:
    """The rest, in the form that `split` reads.

    Where a parameter is a flat piece, a vector of the same length would pass for a moment. So there each
    tensor is stored with one more dimension.
    """
    if shard.param.shape == shard.shape:
        return rest
    return {
        key: value[None] if isinstance(value, Tensor) and value.ndim else value for key, value in rest.items()
    }


def _is_nested(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and len(value) == 1


def adopt(optimizer: Optimizer, shard: Shard) -> None:
    """Fit state that was made before `wrap_model`, as Adagrad's constructor makes it, to the shard."""
    state = optimizer.state.get(shard.param, {})
    for key, value in state.items():
        if is_moment(key, value, shard.param):
            if value.device != shard.param.device:
                state[key] = value.to(shard.param.device)
        elif isinstance(value, Tensor) and value.shape == shard.shape and key not in _COUNTERS:
            mine = value.reshape(-1)[shard.start : shard.stop]
            state[key] = mine.to(shard.param.device, copy=True).view(shard.param.shape)
