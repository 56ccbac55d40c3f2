"""Under `update_in_backward`, a weight has moved and its gradient is gone by the time of the step.

So each is looked at just before its own update, and the step's record is made from those looks.
"""

from collections.abc import Iterable, Sequence

from precisionwrap.diagnostics.watch import rounding, updates
from precisionwrap.diagnostics.watch.inventory import Weight, managed
from precisionwrap.optim import lost
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


class InBackwardWatch:
    """Its dicts are keyed by a parameter's id, since the first backward comes before weights have names."""

    def __init__(self) -> None:
        self.looks: dict[int, updates.Look] = {}
        self.snapshots: dict[int, lost.Snapshot] = {}
        self._weights: dict[Shard, Weight] = {}

    def before_update(self, runtime: Runtime, shards: Sequence[Shard]) -> None:
        for shard in shards:
            if shard not in self._weights:
                self._weights[shard] = managed(shard, runtime)
            weight = self._weights[shard]
            self.looks[id(shard.param)] = updates.look_at(weight)
            if (snapshot := rounding.snapshot_of(weight)) is not None:
                self.snapshots[id(shard.param)] = snapshot

    def forget(self, params: Iterable[int]) -> None:
        for param in params:
            self.looks.pop(param, None)
            self.snapshots.pop(param, None)
