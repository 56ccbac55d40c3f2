"""Wrapping may replace a model's parameters, and frameworks build their optimizers before it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules


@contextmanager
def following_parameters(model: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Around wrapping: afterwards the optimizers hold the parameters that have taken the old ones' places.

    An optimizer is built first, so that the code that makes its groups sees true shapes and names.
    """
    optimizers = list(optimizers)
    for optimizer in optimizers:
        if any(state.get("step", 1) for state in optimizer.state.values() if state):
            raise PolicyError(
                f"The {type(optimizer).__name__} has already stepped, and its state cannot follow the weights "
                "into the policy's storage. Pass a new optimizer."
            )
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    _swap(groups, {id(param): name for name, param in _parameters(model).items()})
    for optimizer in optimizers:
        optimizer.state.clear()
    try:
        yield  # the groups hold names now, or they would keep every whole weight alive while it is sharded
    finally:
        _swap(groups, _parameters(model))
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.Adagrad):  # the one that makes its state when it is built
            for group in optimizer.param_groups:
                options = {name: group[name] for name in ("initial_accumulator_value", "fused")}
                if group["params"]:
                    optimizer.state.update(torch.optim.Adagrad(group["params"], **options).state)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return {next(iter(slots)): param for param, slots in modules.held(model)}


def _swap(groups: list[dict[str, Any]], replacements: dict[Any, Any]) -> None:
    for group in groups:
        keys = [member if isinstance(member, str) else id(member) for member in group["params"]]
        group["params"] = [
            replacements.get(key, member) for key, member in zip(keys, group["params"], strict=True)
        ]
