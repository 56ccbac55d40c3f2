"""Finds 16-bit moving averages of the weights, and measures how well they follow.

An average has no class of its own: it may be a module, a list or a dict. So it is known by what it does. It
lies close to a weight, something writes to it, and it does not come out equal to that weight.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from precisionwrap.averages.ema import Ema
from precisionwrap.backends import observe
from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.records import Array, Average, Record
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.diagnostics.watch.inventory import Inventory, Weight, on_the_heap
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import tensors_in
from precisionwrap.optim import lost
from precisionwrap.policy.fields import dtype_name

_SEARCH_AT_STEP = 2  # some averages are only made after the first step
_NEAR = 0.5  # the distance from its weight, over that weight's norm, within which a tensor is a copy
_SHARPEST = 16  # how many elements give the rate: those whose gap to the weight is the most spacings wide
_SMALL = 0.1  # of a spacing: rounding to nearest never takes a step this small, even if the rate is misjudged


@dataclass
class _Copy:
    """A 16-bit tensor that is close to a weight, as it was last seen."""

    name: str  # the weight's
    tensor: weakref.ref[Tensor]
    dtype: str
    version: int
    values: Array
    target: Array  # the weight's values


class AverageWatch:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.copies: list[_Copy] = []

    def before_step(self, record: Record) -> None:
        if record.step == _SEARCH_AT_STEP:
            self.copies = self._search()
        elif self.copies:
            pairs = self._look_again()
            self.copies = [new for _, new in pairs]
            record.averages = [average for old, new in pairs if (average := _measure(old, new))]

    def _look_again(self) -> list[tuple[_Copy, _Copy]]:
        pairs, gone = [], []
        for old in self.copies:
            if (tensor := old.tensor()) is None:
                gone.append(old)
            elif (new := self._read(old.name, tensor)) is not None:
                pairs.append((old, new))
        if not gone:
            return pairs
        # `average = decay * average + ...` makes a new tensor at every step.
        alive = {id(new.tensor()) for _, new in pairs}
        fresh = {copy.name: copy for copy in self._search() if id(copy.tensor()) not in alive}
        for old in gone:
            if (new := fresh.pop(old.name, None)) is not None:
                old.version = new.version
                pairs.append((old, new))
        return pairs

    def _search(self) -> list[_Copy]:
        weights = self.inventory.weights
        matrices = [name for name, weight in weights.items() if len(weight.piece.shape) > 1 and weight.slots]
        probed = defaultdict(list)
        for name in lost.evenly_chosen(matrices):
            probed[weights[name].param.shape].append(name)

        found = on_the_heap((Tensor, torch.optim.Optimizer, Ema))
        in_training = [(weight.param, weight.param.grad) for weight in weights.values()]
        states = [dict(vars(o).get("state", {})) for o in found if isinstance(o, torch.optim.Optimizer)]
        # Ours rounds without bias. At a high decay, a few steps would not be enough to show that.
        ours = [dict(ema.values) for ema in found if isinstance(ema, Ema)]
        known = tensors_in((in_training, states, ours))
        seen = {_address(tensor) for tensor in known if internals.has_values(tensor)}
        copies = []
        for tensor in found:
            if not internals.has_values(tensor) or tensor.dtype not in sampling.HALVES or not tensor.is_leaf:
                continue
            if tensor.shape in probed and _address(tensor) not in seen:
                seen.add(_address(tensor))
                near = (name for name in probed[tensor.shape] if _is_near(tensor, weights[name]))
                if (match := next(near, None)) is not None and (copy := self._read(match, tensor)):
                    copies.append(copy)
        return copies

    def _read(self, name: str, tensor: Tensor) -> _Copy | None:
        weight = self.inventory.weights[name]
        own, target = weight.piece.local(tensor) if internals.has_values(tensor) else None, weight.local
        if own is None or target is None or own.dtype not in sampling.HALVES:
            return None
        values, targets = (t.take(lost.positions_in(t)).double().cpu().numpy() for t in (own, target))
        version = torch_private.version(tensor)
        return _Copy(name, weakref.ref(tensor), dtype_name(own.dtype), version, values, targets)


def _address(tensor: Tensor) -> int:
    return observe.local_of(tensor).data_ptr()


def _is_near(tensor: Tensor, weight: Weight) -> bool:
    copy, values = sampling.to_host([weight.take(weight.piece.local(tensor)), weight.values()])
    if copy is None or values is None:
        return False
    return bool(np.linalg.norm(copy - values) < _NEAR * np.linalg.norm(values))


def _rate(rates: Array, blur: Array) -> float:
    """The share of its gap that an element closes. Each counts for less the more its spacing blurs that."""
    sharpest = np.argsort(blur)[:_SHARPEST]
    trust = 1 / np.maximum(blur[sharpest], np.median(rates[sharpest]))
    return max(0.0, float(np.average(rates[sharpest], weights=trust)))


def _measure(old: _Copy, new: _Copy) -> Average | None:
    """What one step did to a copy. None for a frozen reference, and for a plain copy of the weight."""
    written = new.version != old.version or not np.array_equal(new.values, old.values)
    copied = any(np.array_equal(new.values, formats.rounded(c.target, new.dtype)) for c in (old, new))
    behind = np.isfinite(new.target + new.values + old.values) & (new.target != old.values)
    if not written or copied or not behind.any():
        return None
    before, after, target = old.values[behind], new.values[behind], new.target[behind]
    gap, moved = np.abs(target - before), (after - before) * np.sign(target - before)
    spacing = formats.spacing(before, new.dtype)
    rate = _rate(moved / gap, blur=spacing / gap)
    due = rate * gap / spacing
    small = due < _SMALL
    return Average(
        name=new.name,
        dtype=new.dtype,
        rate=rate,
        behind=len(gap),
        stuck=int((moved == 0).sum()),
        moved=float(moved.sum()),
        due=float(rate * gap.sum()),
        jumps=int((moved[small] > 0).sum()),
        jumps_due=float(due[small].sum()),
    )
