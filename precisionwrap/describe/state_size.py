"""How much state an optimizer holds for a tensor, found without real weights and before any step."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import warn
from precisionwrap.internals import torch_private, versions
from precisionwrap.internals.nested import tensors_in
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.granularity import has_kernel
from precisionwrap.optim.state import layout
from precisionwrap.optim.state.layout import ParamGroup, State
from precisionwrap.optim.step import choice
from precisionwrap.plan.plan import TensorPlan


def state_bytes(optimizer: Optimizer, plan: TensorPlan) -> int:
    """For the whole tensor, under its policy. Counters are left out.

    The optimizer, which may be a wrapped one, is left as it is. A tensor that it does not hold counts as one of
    its first group.
    """
    owner, group = _holder(optimizer, plan)
    if not has_kernel(owner):
        choice.refuse_int8(owner, [plan])
    weight = torch.nn.Parameter(torch.empty(plan.shape, dtype=torch.float32, device="meta"))
    if torchao.is_its_optimizer(owner):  # its step would start the compiler
        keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
        moments = [torchao.new_moment(owner, weight.to(plan.storage), key) for key in keys]
        return sum(map(_bytes_of, tensors_in(moments)))
    try:
        made = _state_after_a_step(owner, group, weight)
    except Exception as error:  # its own kernels may need real memory
        warn(
            f"{type(owner).__name__} cannot step on the meta device ({type(error).__name__}), so its state is "
            "counted as two moments."
        )
        return 2 * plan.numel * plan.state_dtype.itemsize
    size = 0
    for key, value in made.items():
        if layout.is_moment(key, value, weight) and value.dtype == weight.dtype:
            size += plan.numel * layout.moment_dtype(key, group, plan).itemsize
        else:
            size += sum(tensor.nbytes for tensor in tensors_in(value) if tensor.ndim)
    return size


def _holder(optimizer: Optimizer, plan: TensorPlan) -> tuple[Optimizer, ParamGroup]:
    param = plan.get()
    groups = [
        (owner, group)
        for owner in getattr(optimizer, "optimizers", [optimizer])
        for group in owner.param_groups
    ]
    return next((pair for pair in groups if any(p is param for p in pair[1]["params"])), groups[0])


def _state_after_a_step(optimizer: Optimizer, group: ParamGroup, weight: Tensor) -> State:
    twin = object.__new__(type(optimizer))  # `copy` would keep only the groups and the state
    vars(twin).update(vars(optimizer))
    plainly = {option: False for option in ("fused", "foreach", "capturable") if option in group}
    twin.param_groups, twin.state = [{**group, **plainly, "params": [weight]}], defaultdict(dict)
    twin.state[weight] = versions.state_before_a_step(optimizer, weight)
    weight.grad = torch.empty_like(weight)
    with torch_private.without_step_hooks(twin), torch_private.MetaReadsAsOne():
        type(twin).step(twin)
    return twin.state[weight]


def _bytes_of(moment: Any) -> int:
    if not hasattr(moment, "__tensor_flatten__"):
        return moment.nbytes
    return sum(getattr(moment, name).nbytes for name in moment.__tensor_flatten__()[0])
