"""Wrapping may replace a model's parameters, and frameworks build their optimizers before it."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules


@contextmanager
def following_parameters(model: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Around wrapping: afterwards the optimizers hold the parameters that have taken the old ones' places.

    An optimizer is built first, so that the code that makes its groups sees true shapes and names.
    """
    optimizers = list(optimizers)
    for optimizer in optimizers:
        if has_stepped(optimizer):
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
        _restart(optimizer)


class Successors:
    """Which parameter has taken each one's place, for an optimizer or a list that a script made earlier."""

    def __init__(self) -> None:
        self._of = WeakIdKeyDictionary()

    @contextmanager
    def recording(self, model: nn.Module) -> Iterator[None]:
        """Around wrapping."""
        before = {name: weakref.ref(param) for name, param in _parameters(model).items()}
        yield
        for name, param in _parameters(model).items():
            if (old := before[name]()) is not None and old is not param:
                self._of[old] = param

    def current(self, params: Tensor | Iterable[Tensor]) -> list[Tensor]:
        return [self._of.get(param, param) for param in ([params] if isinstance(params, Tensor) else params)]

    def update(self, optimizer: Optimizer) -> None:
        """For one that has no state to keep."""
        for group in optimizer.param_groups:
            group["params"] = self.current(group["params"])
        _restart(optimizer)


def has_stepped(optimizer: Optimizer) -> bool:
    return any(state.get("step", 1) for state in optimizer.state.values() if state)


def _restart(optimizer: Optimizer) -> None:
    """Give an optimizer the state that it would have if it had been built on the parameters that it now holds."""
    optimizer.state.clear()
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
