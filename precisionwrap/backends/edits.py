"""Weights that forward changes in place, such as a codebook that follows a moving average.

Forward sees a cast or gathered copy of most weights, so such a change would be lost with the copy.
"""

from torch import Tensor

from precisionwrap.base import torch_private
from precisionwrap.errors import PolicyError, some, warn
from precisionwrap.policy.fields import dtype_name
from precisionwrap.shards.shard import Shard

Mark = tuple[int, int]


def mark(copy: Tensor) -> Mark:
    """Differs after an in-place operation or an assignment to `.data`, and costs no read from the device."""
    return torch_private.version(copy), copy.data_ptr()


class Edits:
    """Compares a copy with its stored weight when the copy's mark has changed.

    An operation on `.data` leaves the mark alone, so the first forward in each mode compares every copy.
    """

    def __init__(self, can_keep: bool) -> None:
        self._can_keep = (
            can_keep  # several ranks might each make another change, and no change is the right one
        )
        self._modes_seen: set[bool] = set()
        self._compare_all = False
        self._kept: set[Shard] = set()
        self.compared = False  # in this forward
        self.lost: list[str] = []

    def begin_forward(self, training: bool) -> None:
        self._compare_all = training not in self._modes_seen
        self._modes_seen.add(training)
        self.compared, self.lost = False, []

    def inspect(self, shard: Shard, copy: Tensor, before: Mark) -> None:
        if not self._compare_all and shard not in self._kept and mark(copy) == before:
            return
        self.compared = True
        seen, stored = copy.detach().reshape(-1)[shard.start : shard.stop], shard.local
        if copy.shape != shard.shape:
            self.lost.append(shard.name)
            return
        changed = (seen != stored.to(seen.dtype)) & ~seen.isnan()
        if shard not in self._kept and not changed.any():
            return
        if not self._can_keep:
            self.lost.append(shard.name)
            return
        stored.copy_(seen.to(stored.dtype).where(changed, stored))
        if shard not in self._kept:
            self._kept.add(shard)
            warn(
                f"forward changes {shard.name} in place. The change is kept, but was made in "
                f"{dtype_name(seen.dtype)}, which loses small steps. Name the weight in keep_fp32.names."
            )


def refuse_lost(names: list[str]) -> None:
    if names:
        raise PolicyError(
            f"forward changed {some(dict.fromkeys(names))} in place, but sees only a cast or gathered copy, so "
            "the change is lost. Register the tensor as a buffer, make the change outside forward, or on ddp "
            "name it in keep_fp32.names."
        )
