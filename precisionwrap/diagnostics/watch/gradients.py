"""What happens to the gradients between backward and the step: unscaling, clipping, or both out of order.

A few gradients are sampled at each turn. Their ratios show a clip or a loss scale that is written by hand.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from precisionwrap.backends import observe
from precisionwrap.diagnostics.records import Array, Clip, Record
from precisionwrap.diagnostics.watch import internals, sampling
from precisionwrap.diagnostics.watch.inventory import Inventory, Weight
from precisionwrap.runtime import registry

_PROBES = 8
_FEWEST_CLAMPED = 8  # samples at one limit that are no coincidence


@dataclass
class _Mark:
    """The probed gradients at one moment, divided by any loss scale that is known."""

    values: dict[str, Array]
    scale: float
    clip: Clip | None = None  # the clip that has just run
    clipped: frozenset[int] = frozenset()  # the parameters that it was given; empty for all


class GradientWatch:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.scaler: torch.amp.GradScaler | None = None
        self.scaled_by = 1.0
        self.asked_for_scale = False
        self.largest: float | None = None  # the largest element that the running clip by value was given
        self.marks: list[_Mark] = []

    def note_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if scaler.is_enabled():
            asked = self.asked_for_scale  # the doctor's own call does not count
            self.scaler, self.scaled_by = scaler, scaler.get_scale()
            self.asked_for_scale = asked

    def before_get_scale(self, scaler: torch.amp.GradScaler) -> None:
        self.asked_for_scale = True

    def scale(self, optimizer: torch.optim.Optimizer | None = None) -> float:
        """The loss scale that the gradients carry now, as far as a GradScaler or a policy says."""
        if self.scaler is not None:
            return 1.0 if internals.has_unscaled(self.scaler, optimizer) else self.scaled_by
        shards = (weight.shard for weight in self.inventory.weights.values())
        for shard in shards:
            if shard is not None and (runtime := registry.runtime_for(shard.param)) is not None:
                return runtime.gradients.scale_of(shard)
        return 1.0

    def after_backward(self) -> None:
        self.marks = []
        self.mark()

    def mark(self, optimizer: torch.optim.Optimizer | None = None) -> _Mark:
        weights = [item for item in self.inventory.weights.items() if item[1].slots]
        probes = dict(weights[:: len(weights) // _PROBES + 1])
        arrays = sampling.to_host([weight.take(weight.grad) for weight in probes.values()])
        scale = self.scale(optimizer)
        values = {
            name: array / scale for name, array in zip(probes, arrays, strict=True) if array is not None
        }
        self.marks.append(_Mark(values, scale))
        return self.marks[-1]

    def before_clip_by_value(self, params: Iterable[Tensor]) -> None:
        """Samples would miss the few elements that such a clip is there for."""
        self.mark()
        grads = [observe.local_of(param.grad) for param in params if param.grad is not None]
        readable = [grad for grad in grads if internals.is_readable(grad) and grad.numel()]
        sizes = sampling.read_numbers([torch.linalg.vector_norm(grad, math.inf).float() for grad in readable])
        self.largest = float(np.max(sizes, initial=0.0))

    def after_clip(
        self, params: Iterable[Tensor], limit: float, norm: Tensor | None, by_value: bool = False
    ) -> None:
        mark = self.mark()
        own_norm = None if norm is None or observe.spans_ranks(norm) else float(norm)
        mark.clip = Clip(float(limit), own_norm, mark.scale, by_value, self.largest if by_value else None)
        mark.clipped = frozenset(map(id, params))

    def before_step(self, record: Record, optimizer: torch.optim.Optimizer, held: dict[str, Weight]) -> float:
        """Fill in the record. Returns what to divide gradients by to have them unscaled and unclipped."""
        last = self.mark(optimizer)
        record.asked_for_scale = self.asked_for_scale
        marks, params = self.marks, {id(weight.param) for weight in held.values()}
        ratios = [_ratio(old, new, held) for old, new in itertools.pairwise(marks)]

        for index, mark in enumerate(marks):
            if mark.clip is not None and (not mark.clipped or mark.clipped & params):
                later = ratios[index] if index < len(ratios) else None
                by_hand = 1 / later if later is not None and later <= 0.5 else 1.0
                record.clips.append(replace(mark.clip, scale=mark.clip.scale * by_hand))
        if not any(clip.by_value for clip in record.clips):
            record.clips += filter(None, (_clamp(mark, held) for mark in marks if mark.scale > 1))
        if ratios and None not in ratios:
            record.shrink = math.prod(filter(None, ratios))
        for ratio, mark in zip(ratios, marks[1:], strict=True):
            if ratio is not None and mark.scale > 1:
                record.shrink_while_scaled *= ratio
        # A turn that is no plain factor, such as an all-reduce by hand, is part of making the gradient.
        factors = itertools.takewhile(lambda ratio: ratio is not None, reversed(ratios))
        return last.scale * math.prod(filter(None, factors))


def _clamp(mark: _Mark, held: dict[str, Weight]) -> Clip | None:
    """A clamp by hand, in the loop or in a hook. It piles several tensors' gradients up at plus or minus
    one value."""
    tensors = [values for name, values in mark.values.items() if name in held]
    every = np.concatenate(tensors) if tensors else np.zeros(1)
    limit = np.abs(every).max()
    above, below = (every == limit).sum(), (every == -limit).sum()
    reaching = sum((np.abs(values) == limit).any() for values in tensors)
    if not 0 < limit < np.inf or not (above and below) or above + below < _FEWEST_CLAMPED or reaching < 2:
        return None
    scaled = float(limit) * mark.scale
    # What it cut off is gone. All that is known is that it was more than the limit.
    return Clip(scaled, None, mark.scale, by_value=True, largest=math.nextafter(scaled, math.inf))


def _ratio(old: _Mark, new: _Mark, held: dict[str, Weight]) -> float | None:
    """The one factor that takes the old gradients to the new, if there is one."""
    names = [name for name in old.values if name in new.values and name in held]
    if not names:
        return None
    a, b = (np.concatenate([mark.values[name] for name in names]).astype(np.float64) for mark in (old, new))
    if not (np.isfinite(a).all() and np.isfinite(b).all() and a.any() and b.any()):
        return None
    ratio = float(a @ b / (a @ a))
    rounding = max(torch.finfo(held[name].param.dtype).eps for name in names)
    return ratio if ratio > 0 and np.linalg.norm(b - ratio * a) <= 4 * rounding * np.linalg.norm(b) else None
