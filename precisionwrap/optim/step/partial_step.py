"""Calling an optimizer's own `step` for some tensors only."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.optim.state.layout import ParamGroup, State


def step(
    optimizer: Optimizer,
    members: Iterable[tuple[Tensor, ParamGroup]],
    states: dict[Tensor, State] | None = None,
) -> None:
    """Step these tensors alone, each with the options of its group. No hook fires.

    `states` takes the place of the optimizer's state, for tensors that it does not hold.
    """
    groups: dict[int, tuple[ParamGroup, dict[str, Any]]] = {}
    for tensor, group in members:
        if id(group) not in groups:
            groups[id(group)] = group, {**group, "params": []}
            groups[id(group)][1].pop("param_names", None)
        groups[id(group)][1]["params"].append(tensor)
    own = optimizer.param_groups, optimizer.state
    attributes = {key: value for key, value in vars(optimizer).items() if type(value) in (int, float)}
    optimizer.param_groups = [copy for _, copy in groups.values()]
    if states is not None:
        optimizer.state = defaultdict(dict, states)
    try:
        with torch_private.without_step_hooks(optimizer):
            optimizer.step()
    finally:
        optimizer.param_groups, optimizer.state = own
    changed = [key for key, value in attributes.items() if getattr(optimizer, key) != value]
    for group, copy in groups.values():
        changed += [key for key, value in copy.items() if key != "params" and _differs(value, group.get(key))]
    if changed:
        raise PolicyError(
            f"{type(optimizer).__name__}.step() changed {changed[0]}, which its tensors share, but here it is "
            "called many times a step, for a few tensors each. Keep that in each tensor's state, or use "
            "fp32_master and set neither `elementwise` nor `per_tensor`."
        )


def _differs(new: Any, old: Any) -> bool:
    return new is not old and not (
        isinstance(new, int | float) and isinstance(old, int | float) and new == old
    )
