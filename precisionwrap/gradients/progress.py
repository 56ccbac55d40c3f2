"""How far a backward has come: which units it has left for good.

Autograd runs later operations first. So when it reaches the output of one call, it is done with every call
that began after that one ended. A unit is finished when that holds for its first call since the last backward,
which covers units that are called several times, and both kinds of activation checkpointing.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends.autograd_hooks import hook_outputs
from precisionwrap.internals import torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.plan.plan import Unit


class Progress:
    """Calls `on_finished` during backward, with each unit that is finished."""

    def __init__(self, units: Iterable[Unit], on_finished: Callable[[Unit], None]) -> None:
        self._on_finished = on_finished
        self._units = {unit.module: unit for unit in units}
        self._clock = 0  # counts calls as they begin
        self._first_start: dict[Unit, int] = {}  # earliest first
        self._latest_end: dict[Unit, int] = {}
        self._has_grad = False
        for module in self._units:
            _followers.add(module, self)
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
        """Backward has reached the output of a call that ended at `end`. Finish the units that began after it."""
        while self._first_start:
            unit, start = next(reversed(self._first_start.items()))  # the one that began last
            if start <= end:
                return
            del self._first_start[unit]
            self._on_finished(unit)


_followers: Owners[Progress] = Owners()


@torch_private.never_compiled
def _before_unit(module: nn.Module, args: Any) -> None:
    if progress := _followers.get(module):
        progress._begin(module)


@torch_private.never_compiled
def _after_unit(module: nn.Module, args: Any, output: Any) -> None:
    if progress := _followers.get(module):
        progress._end(module, output)
