"""Keeping a backward from using a weight that has changed since its forward.

Autograd refuses that by itself for a tensor that it has saved, if the tensor's version has gone up. It cannot
tell when activation checkpointing or FSDP1 reads the weight again, so that is checked here, by a clock.
"""

import math
from collections.abc import Iterable

from precisionwrap.errors import PolicyError
from precisionwrap.shards.shard import Shard


class Changes:
    def __init__(self) -> None:
        self.now = 0  # counts the changes
        self._changed_at: dict[Shard, int] = {}
        # The time of the earliest forward that the running backward has reached.
        self._oldest_forward = math.inf

    def note(self, shards: Iterable[Shard]) -> None:
        self.now += 1
        self._changed_at.update(dict.fromkeys(shards, self.now))

    def reach(self, forward_time: int) -> None:
        self._oldest_forward = min(self._oldest_forward, forward_time)

    def end_backward(self) -> None:
        self._oldest_forward = math.inf

    def check_recomputation(self, shards: Iterable[Shard]) -> None:
        self.require_unchanged(shards, since=self._oldest_forward)

    def require_unchanged(self, shards: Iterable[Shard], since: float) -> None:
        for shard in shards if since < self.now else ():
            if self._changed_at.get(shard, 0) > since:
                raise PolicyError(
                    f"Backward needs {shard.name} as forward saw it, but it has been updated or loaded since. "
                    "Run every backward before the step, or run the forward again after it. Under "
                    "update_in_backward, optimizer.backward is the step, unless it is given retain_graph=True."
                )
