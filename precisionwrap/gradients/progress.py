"""How far a backward has come: which units it has left for good.

Autograd runs later operations first. So when it reaches the output of one call, it is done with every call
that began after that one ended. A unit is finished when that holds for its first call since the last backward,
which covers units that are called several times, and both kinds of activation checkpointing.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends.base import hook_outputs
from precisionwrap.internals import torch_private
from precisionwrap.plan.plan import Unit


class Progress:
    def __init__(self, units: Iterable[Unit], on_finished: Callable[[Unit], None]) -> None:
        self._on_finished = on_finished
        self._units = {unit.module: unit for unit in units}
        self._clock = 0  # counts calls as they begin
        self._first_start: dict[Unit, int] = {}  # earliest first
        self._latest_end: dict[Unit, int] = {}
        self._has_grad = False
        for module in self._units:
            _followers[module] = weakref.ref(self)
            module.register_forward_pre_hook(_before_unit)
            module.register_forward_hook(_after_unit)

    def before_forward(self) -> None:
        # Asked here, because reentrant checkpointing turns gradients off around the units themselves.
        self._has_grad = torch.is_grad_enabled()

    def after_backward(self) -> None:
        self._first_start.clear()

    def _begin(self, module: nn.Module) -> None:
        if self._has_grad and not torch_private.in_backward():
            self._clock += 1
            self._first_start.setdefault(self._units[module], self._clock)

    def _end(self, module: nn.Module, output: Any) -> None:
        unit = self._units[module]
        # A recomputation stands for the latest call, or for an earlier one.
        if not torch_private.in_backward():
            self._latest_end[unit] = self._clock
        hook_outputs(output, partial(self._reach, self._latest_end.get(unit, self._clock)))

    def _reach(self, end: int, _: Tensor) -> None:
        while self._first_start and next(reversed(self._first_start.values())) > end:
            self._on_finished(self._first_start.popitem()[0])


# The hooks are plain functions, so that a copy or a pickle of the model takes nothing of ours along.
_followers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Progress]] = weakref.WeakKeyDictionary()


def _follower_of(module: nn.Module) -> Progress | None:
    return _followers[module]() if module in _followers else None


@torch_private.never_compiled
def _before_unit(module: nn.Module, args: Any) -> None:
    if progress := _follower_of(module):
        progress._begin(module)


@torch_private.never_compiled
def _after_unit(module: nn.Module, args: Any, output: Any) -> None:
    if progress := _follower_of(module):
        progress._end(module, output)
