"""One process, which holds every weight whole and casts it on access."""

from typing import Any

from precisionwrap.backends.base import Backend
from precisionwrap.backends.edits import refuse_lost
from precisionwrap.internals import torch_private
from precisionwrap.plan.plan import Unit
from precisionwrap.shards.shard import Shard


class Single(Backend):
    """It needs no process group, and no wrapper of torch's. `Ddp` adds the averaging over ranks to it."""

    def place(self, unit: Unit) -> list[Shard]:
        return [self._whole(tensor) for tensor in unit.params]

    def can_use(self, shard: Shard) -> bool:
        return True

    def final_gradients(self, unit: Unit, shards: list[Shard]) -> list[Shard]:
        if self.reducer.diverts:
            return []
        # A weight that is also used outside its unit gets its gradient later.
        return [shard for shard in shards if shard.plan in self.reached]

    def reduce(self) -> None:
        """There is no other rank to average with."""

    @torch_private.never_compiled
    def _after_forward(self, output: Any) -> None:
        if self.edits.is_first or self.ranks.all.size == 1:  # otherwise the step raises, on all ranks
            refuse_lost(self.edits.take_lost())
        # The weights' own hooks would do, but under reentrant checkpointing they see only inner backwards.
        self._follow_output(output)
