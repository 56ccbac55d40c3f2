"""The share of a step's updates that rounding lost, measured on a sample of the weights.

A weight that stays put has not always lost its update. Unbiased rounding leaves most weights alone, and makes
up for that by moving a few by a whole spacing. To tell the two apart, one must know how far a weight was due
to move. A tensor's smallest weights show it, whatever the optimizer, because their spacing is the finest.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision

_TENSORS, _ELEMENTS = 32, 4096  # the size of the sample
_SMALLEST = 16  # how many of a tensor's sampled weights show how far the others are due to move
_COARSE = 4  # a weight is coarse if its spacing is this many times that far
_MOST_JUMPS = 8  # what one tensor may add to the counts of jumps, so that an odd one outvotes no others
_HIDDEN_BITS = 8

T = TypeVar("T")


class Tally(NamedTuple):
    """What became of the sampled updates. Tallies of several steps or ranks add up."""

    updates: float  # weights that had a gradient
    coarse: float  # those of them that an update of the usual size can move only by luck
    stuck: float  # coarse weights that did not move
    jumps: float  # coarse weights that did
    jumps_due: float  # how many unbiased rounding would have moved, on average
    outwards: float  # coarse weights that moved away from zero, less those that moved towards it

    @property
    def falls_short(self) -> bool:
        """Whether far fewer weights jumped than were due to. The margin covers the estimate's error."""
        return self.jumps <= self.jumps_due / 3

    @property
    def drifts(self) -> bool:
        """Whether rounding always goes one way, as truncation does. That moves half of the coarse weights."""
        return abs(self.outwards) > self.coarse / 3


@dataclass(frozen=True)
class Snapshot:
    """Some of one tensor's weights before a step."""

    positions: Tensor
    values: Tensor
    spacing: Tensor  # infinite for a weight without a gradient, which is not due to move

    @classmethod
    def take(cls, weights: Tensor, hidden: Tensor | None, grad: Tensor) -> "Snapshot":
        positions = positions_in(weights)
        values, info = _read(weights, hidden, positions), torch.finfo(weights.dtype)
        epsilon = info.eps if hidden is None else info.eps / 2**_HIDDEN_BITS
        # The second bound keeps the reciprocal of a zero's spacing finite.
        spacing = values.abs().clamp(min=max(info.tiny, 1e-20)).log2().floor().exp2() * epsilon
        return cls(positions, values, spacing.where(grad.take(positions) != 0, torch.inf))

    def change(self, weights: Tensor, hidden: Tensor | None) -> Tensor:
        """How far each weight has since moved away from zero."""
        change = _read(weights, hidden, self.positions) - self.values
        return change.where(self.values >= 0, -change)


def positions_in(tensor: Tensor) -> Tensor:
    """The flat indices of the sample. The stride is odd, so that it does not follow one column."""
    stride = tensor.numel() // _ELEMENTS | 1
    return torch.arange(0, tensor.numel(), stride, device=tensor.device)[:_ELEMENTS]


def evenly_chosen(tensors: Sequence[T]) -> Sequence[T]:
    """Enough of a model's tensors. The stride is odd, so that it does not follow one kind of layer."""
    return tensors[:: len(tensors) // _TENSORS | 1]


def count(snapshots: Sequence[Snapshot], changes: Sequence[Tensor], due: Tensor | None = None) -> Tensor:
    """The fields of a `Tally`, left on the device. Below, a row is a tensor and a column a weight.

    `due` is a column of the mean distance that each tensor's weights were due to move, if that is known.
    """
    spacing = pad_sequence([s.spacing for s in snapshots], batch_first=True, padding_value=torch.inf)
    active = spacing.isfinite()
    change = pad_sequence(list(changes), batch_first=True).where(active, 0.0)

    smallest = spacing.topk(min(_SMALLEST, spacing.shape[1]), largest=False).indices
    if due is None:
        due = _usual_distance(change.gather(1, smallest).abs(), spacing.gather(1, smallest))
    coarse = active & (spacing > _COARSE * due)
    moved = change != 0

    # The weights that gave the estimate cannot also test it.
    tested = coarse.scatter(1, smallest, False)
    jumps, jumps_due = (tested & moved).sum(1), (due / spacing).where(tested, 0.0).sum(1)
    vote = _MOST_JUMPS / torch.maximum(jumps, jumps_due).clamp(min=_MOST_JUMPS)
    fields = active, coarse, coarse & ~moved, jumps * vote, jumps_due * vote, change.sign() * coarse
    return torch.stack([field.sum(dtype=torch.float32) for field in fields])


def _usual_distance(distance: Tensor, spacing: Tensor) -> Tensor:
    """Each row's mean distance. A weight counts for less the more its spacing blurs its move."""
    trust = 1 / torch.maximum(spacing, distance.median(1, keepdim=True).values)
    return ((distance * trust).sum(1, keepdim=True) / trust.sum(1, keepdim=True)).nan_to_num()


def _read(weights: Tensor, hidden: Tensor | None, positions: Tensor) -> Tensor:
    return full_precision(weights.take(positions), None if hidden is None else hidden.take(positions)).float()


class LostUpdates:
    """Call `expect` ahead of the step's last backward, `before` between that and the step, and `after` at the end.

    `expect` matters under `update_in_backward`, where the gradients are gone by the time of `before`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._runtime = runtime_of(model)
        # Matrices hold nearly all of the weights, and norms, if kept, lose nothing.
        trainable = [shard for shard in self._runtime.shards() if shard.plan.trainable]
        self._shards = evenly_chosen([shard for shard in trainable if len(shard.shape) >= 2] or trainable)
        self._snapshots: dict[Shard, Snapshot] = {}

    def expect(self) -> None:
        self._runtime.gradients.early.observer = self._look_at

    def before(self) -> None:
        self._look_at(self._shards)

    def _look_at(self, shards: Collection[Shard]) -> None:
        for shard in self._shards:
            if shard in shards and (grad := shard.grad) is not None and grad.numel():
                self._snapshots[shard] = Snapshot.take(shard.local, shard.hidden, grad)

    def after(self) -> float:
        """Of the sampled weights that had a gradient, the share whose update was lost. Collective."""
        world = self._runtime.ranks.all
        counts = torch.zeros(len(Tally._fields), device=world.device)
        snapshots, self._snapshots = self._snapshots, {}
        self._runtime.gradients.early.observer = None
        if snapshots:
            changes = [snapshot.change(shard.local, shard.hidden) for shard, snapshot in snapshots.items()]
            counts = count(list(snapshots.values()), changes)
        tally = Tally(*world.stack(counts).sum(0).tolist())
        return tally.stuck / tally.updates if tally.stuck and (tally.falls_short or tally.drifts) else 0.0
