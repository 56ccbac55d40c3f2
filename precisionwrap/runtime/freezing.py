"""Parameters that a script freezes or unfreezes after wrapping."""

import json

from precisionwrap.backends.base import Backend
from precisionwrap.errors import PolicyError, some
from precisionwrap.plan.may_train import entries_for

_ON_EVERY_RANK = "Freeze and unfreeze the same parameters on every rank, before the same forward."


class Freezing:
    """Whatever was planned as trainable may be switched either way. Nothing else has the storage to train."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._flags = self._read_flags()  # at the latest forward that trained anything

    def notice_changes(self) -> None:
        """Call before a forward with gradients. It is collective if the set of parameters that train has changed."""
        flags = self._read_flags()
        # A model that is frozen whole, as a GAN's critic is at every step, has no gradient for ranks to agree on.
        if flags == self._flags or not any(flags):
            return
        self._require_same_on_all_ranks(flags)
        self._refuse_unplanned()
        self._flags = flags
        self._backend.follow_unfreezing()

    def _read_flags(self) -> tuple[bool, ...]:
        return tuple([shard.param.requires_grad for shard in self._backend.shards])

    def _require_same_on_all_ranks(self, flags: tuple[bool, ...]) -> None:
        self._backend.meetings.meet("the first forward after requires_grad was changed", _ON_EVERY_RANK)
        first, *others = self._backend.ranks.all.gather(flags)
        for rank, theirs in enumerate(others, start=1):
            for shard, on_rank_0, there in zip(self._backend.shards, first, theirs, strict=True):
                if on_rank_0 != there:
                    raise PolicyError(
                        f"requires_grad of {shard.name} is {on_rank_0} on rank 0, but {there} on rank {rank}. "
                        f"{_ON_EVERY_RANK}"
                    )

    def _refuse_unplanned(self) -> None:
        unplanned = [shard for shard in self._backend.shards if not shard.plan.trainable]
        if unfrozen := [shard.name for shard in unplanned if shard.param.requires_grad]:
            entries = entries_for(
                unfrozen, [shard.name for shard in unplanned if not shard.param.requires_grad]
            )
            raise PolicyError(
                f"{some(unfrozen)}: frozen when the model was wrapped, and so not stored for training, but unfrozen "
                f"now. Add `may_train: {json.dumps(entries)}` to the policy."
            )
