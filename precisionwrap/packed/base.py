"""A model's packed weights, and when each unit of them is gathered, widened and dropped."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends.autograd_hooks import hook_outputs
from precisionwrap.backends.base import Backend
from precisionwrap.errors import StateDictError, some
from precisionwrap.internals import torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.packed.autocast import AutocastWeight
from precisionwrap.packed.placeholder import PackedWeight, WidenedWeight
from precisionwrap.packed.saved import SavedWeights
from precisionwrap.packed.store import Gather, Store
from precisionwrap.packed.unit import PackedUnit
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.shards.values import Read


@dataclass(eq=False)
class _Call:
    """One forward of one unit."""

    unit: PackedUnit
    version: int  # of the widened weights, as it began
    saved: SavedWeights | None  # while these hooks are in force
    in_backward: bool  # whether it is a recomputation
    entered_in: int = -1  # the latest backward that has reached its outputs


class PackedBase:
    """Backends leave packed weights alone, and this does for them what FSDP does for the others.

    A unit is widened for each call, and dropped after it. Backward widens it again on reaching its outputs, or else
    on needing a weight, and drops it for the next. Meanwhile the next unit's runs are gathered. With
    `frozen_dtype: null` it holds nothing and does nothing.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._units: dict[nn.Module, PackedUnit] = {}  # inner before outer
        self._unit_of: dict[TensorPlan, PackedUnit] = {}
        self._running: list[_Call] = []  # outermost first
        self._widened: list[PackedUnit] = []
        self._ahead: tuple[PackedUnit, list[Gather]] | None = None  # the gather that overlaps the work
        self._latest: PackedUnit | None = None  # the unit that this forward has called last
        self._in_forward = False
        self._follows_a_backward = False  # whether one will call `_release` at its end

    def __bool__(self) -> bool:
        return bool(self._units)

    # Wrapping

    @torch.no_grad()
    def pack(self, unit: Unit, source_of: Callable[[TensorPlan], Read]) -> None:
        """Pack this rank's part of a unit, before the backend places the rest. Collective."""
        if not unit.packed:
            return
        packed = PackedUnit(unit, self._backend.ranks.sharers)
        with self._backend.ranks.all.together():
            for tensor, store in packed.store_of.items():
                store.fill(tensor, source_of(tensor))
        for module in unit.module.modules():
            if (inner := self._units.get(module)) is not None and inner.outer is None:
                inner.outer = packed
        self._units[unit.module] = packed
        self._unit_of.update(dict.fromkeys(unit.packed, packed))
        if unit.name:  # `forward` stands for the root's hooks, since other methods run under the policy too
            _bases.add(unit.module, self)
            unit.module.register_forward_pre_hook(_before_unit, prepend=True)
            unit.module.register_forward_hook(_after_unit, always_call=True)
            self._backend.other_gathers.append(unit)

    def finish(self) -> None:
        if not self:
            return
        torch_private.let_compiled_code_take(WidenedWeight, AutocastWeight, PackedWeight)
        # Until a forward has shown the order of the calls, take it to be that of the modules.
        for unit, following in pairwise(filter(None, map(self._units.get, self._backend.model.modules()))):
            unit.next = following

    # Values

    def store_of(self, tensor: TensorPlan) -> Store:
        return self._unit_of[tensor].store_of[tensor]

    def read(self, tensor: TensorPlan, start: int = 0, stop: int | None = None) -> Tensor:
        """A range of a flattened weight, dequantised into its storage dtype. Collective on a sharded backend."""
        self._unit_of[tensor].require_in_place()
        return (
            self.store_of(tensor)
            .read(tensor, start, tensor.numel if stop is None else stop)
            .to(tensor.storage)
        )

    def require_same(self, given: Mapping[TensorPlan, Tensor]) -> None:
        """For whole values that are being loaded. Collective on a sharded backend, if there are any."""
        if not given:
            return
        others = [t.name for t, values in given.items() if not self.store_of(t).matches(t, values)]
        if self._backend.is_sharded:  # each rank has compared only its own part
            self._backend.meetings.meet("load_state_dict()")
            others = [name for names in self._backend.ranks.all.gather(others) for name in names]
        if others:
            raise StateDictError(
                f"The state dict has other values for {some(dict.fromkeys(others), 3)}, which frozen_dtype has "
                "packed. Load a base before wrap_model, or pass it as `weights`. To load only the rest, leave "
                "these keys out and pass strict=False."
            )

    # Forward

    def forward(self, call: Callable[[], Any]) -> Any:
        """Run a call of the whole model."""
        self._begin_forward()
        output = None
        try:
            output = call()
        finally:
            self._end_forward(output)
        return output

    @torch_private.never_compiled
    def _begin_forward(self) -> None:
        for unit in self._units.values():
            unit.require_in_place()
        if not torch_private.in_backward():  # clear up after one that raised
            self._running.clear()
            self._release()
        self._in_forward, self._latest = True, None
        self._show_placeholders()
        if (root := self._units.get(self._backend.model)) is not None:
            self._begin(root)

    @torch_private.never_compiled
    def _end_forward(self, output: Any) -> None:
        try:
            if (root := self._units.get(self._backend.model)) is not None:
                self._end(root, output)
        finally:
            self._in_forward = False
            if not torch_private.in_backward():
                while self._running:  # KeyboardInterrupt skips a module's hooks
                    self._leave(self._running.pop())
                if self._latest is not None:
                    self._latest.next = None
                self._drop(keep=None)
            self._show_placeholders()

    def _before_unit(self, module: nn.Module) -> None:
        # Outside the policy, a module computes with its weights as they are stored. The placeholders can do that.
        if self._in_forward or torch_private.in_backward() or self._backend.is_sharded:
            self._backend.before_other_gather(self._units[module].unit)
            self._begin(self._units[module])

    def _begin(self, unit: PackedUnit) -> None:
        in_backward = torch_private.in_backward()
        if in_backward:
            wide = self._widen_for_backward(unit)
        else:
            unit.previous, self._latest = self._latest, unit
            if unit.previous is not None:
                unit.previous.next = unit
            wide = self._widen(unit, then=unit.next)
        saved = None
        if torch.is_grad_enabled():
            saved = SavedWeights(wide, partial(self._widen_for_backward, unit))
            saved.__enter__()
        self._running.append(_Call(unit, torch_private.version(wide), saved, in_backward))

    def _end(self, unit: PackedUnit, output: Any) -> None:
        """Also called if the unit has raised, perhaps before its call could begin."""
        if not self._running or self._running[-1].unit is not unit:
            return
        call = self._running.pop()
        self._leave(call)
        hook_outputs(output, partial(self._enter, call))
        if call.in_backward:  # which is about to use the weights
            return
        try:
            if output is not None:
                unit.require_in_place()
            if unit.wide is not None and torch_private.version(unit.wide) != call.version:
                self._backend.edits.lose_all(f"the packed {name}" for name in unit.changed_weights())
        finally:
            self._drop(keep=None)

    def _leave(self, call: _Call) -> None:
        saved, call.saved = call.saved, None
        if saved is not None:
            saved.__exit__(None, None, None)

    # Backward

    def before_recomputation(self, tensors: Iterable[TensorPlan]) -> None:
        """Backward is calling a module with these weights, and perhaps not the rest of its unit."""
        for tensor in tensors:
            if tensor.packed:
                self._widen_for_backward(self._unit_of[tensor])

    @torch_private.never_compiled
    def _enter(self, call: _Call, _: Tensor) -> None:
        """All ranks come here in the same order, even if they use different weights of the unit."""
        if call.entered_in != torch_private.backward_id():
            call.entered_in = torch_private.backward_id()
            self._widen_for_backward(call.unit)

    def _widen_for_backward(self, unit: PackedUnit) -> Tensor:
        if unit.wide is not None:
            return unit.wide
        if not self._follows_a_backward and torch_private.in_backward():
            self._follows_a_backward = True
            torch_private.after_backward(self._release)
        return self._widen(unit, then=unit.previous)

    # Widening and dropping

    def _widen(self, unit: PackedUnit, then: PackedUnit | None) -> Tensor:
        """Give the unit plain weights, and start to gather the one that is expected next."""
        if unit.wide is None:
            self._drop(keep=unit)
            with _unnoticed():
                unit.widen(self._take_gathered(unit))
                self._widened.append(unit)
                if then is not None and then.wide is None and self._backend.ranks.sharers.size > 1:
                    self._ahead = then, then.gather()
        assert unit.wide is not None
        return unit.wide

    def _take_gathered(self, unit: PackedUnit) -> list[Gather]:
        if self._ahead is None or self._ahead[0] is not unit:
            self._discard_ahead()
            return unit.gather()
        (_, gathers), self._ahead = self._ahead, None
        return gathers

    def _discard_ahead(self) -> None:
        ahead, self._ahead = self._ahead, None
        for gather in ahead[1] if ahead else ():
            gather.wait()

    def _drop(self, keep: PackedUnit | None) -> None:
        """Drop the widened units, but for those that are running or lie around `keep`."""
        running = [call.unit for call in self._running]
        for unit in list(self._widened):
            if unit not in running and not (keep is not None and keep.is_inside(unit)):
                self._widened.remove(unit)
                unit.show_placeholders(self._in_forward)

    def _release(self) -> None:
        self._follows_a_backward = False
        self._drop(keep=None)
        self._discard_ahead()

    def _show_placeholders(self) -> None:
        for unit in self._units.values():
            if unit.wide is None:
                unit.show_placeholders(self._in_forward)


@contextmanager
def _unnoticed() -> Iterator[None]:
    """Around widening. An inference tensor would count no writes, and selective checkpointing expects the same
    operations in a recomputation, which finds its unit widened already."""
    is_checkpointed = torch_private.saved_tensor_hooks() is not None
    with torch_private.without_dispatch_modes() if is_checkpointed else nullcontext():  # noqa: SIM117
        with torch.inference_mode(False):
            yield


_bases: Owners[PackedBase] = Owners()


@torch_private.never_compiled
def _before_unit(module: nn.Module, args: Any) -> None:
    if (base := _bases.get(module)) is not None:
        base._before_unit(module)


@torch_private.never_compiled
def _after_unit(module: nn.Module, args: Any, output: Any) -> None:
    if (base := _bases.get(module)) is not None:
        base._end(base._units[module], output)
