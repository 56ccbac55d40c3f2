"""Which parameters have a gradient after a backward.

Backends send zeros for a parameter that a rank did not use. If no rank used it, those zeros must not stay: an
optimizer would take them for a gradient, and decay and momentum would move the weight.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.backends.base import Backend
from precisionwrap.ranks.devices import upload
from precisionwrap.shards.shard import Shard


class Usage:
    """A parameter is *active* on a rank if it had a gradient before, or if it is not frozen and this backward
    reached it there.

    Hooks tell that on the host. A rank on which all are active knows the outcome, and need not read it.
    """

    def __init__(self, backend: Backend, trainable: Sequence[Shard]) -> None:
        self._backend, self._trainable = backend, trainable
        self._had_gradient: set[Shard] = set()
        self._idle_zeros: set[Shard] = set()
        self._active_empty: set[Shard] = set()
        self._was_put_off = False  # whether ranks have run a backward since they last settled
        self._empty = [shard for shard in trainable if not shard.param.numel()]

    def before_backward(self) -> None:
        held = {shard for shard in self._trainable if shard.param.grad is not None}
        self._had_gradient = (held - self._idle_zeros) | self._active_empty
        self._idle_zeros, self._active_empty = set(), set()

    def put_off(self, shards: Sequence[Shard], here: list[bool]) -> None:
        """In place of `settle`, after a backward under `no_sync`. Note where `.grad` will mislead the next one."""
        self._was_put_off = True
        for shard, is_active in zip(shards, here, strict=True):
            if is_active and not shard.param.numel():
                self._active_empty.add(shard)
            elif not is_active and shard.param.grad is not None:  # FSDP reduces under `no_sync` too
                self._idle_zeros.add(shard)

    def active_here(self, shards: Sequence[Shard]) -> list[bool]:
        reached = self._backend.reached
        return [s in self._had_gradient or (s.plan in reached and s.param.requires_grad) for s in shards]

    def settle(self, shards: Sequence[Shard], here: list[bool]) -> None:
        """Leave a gradient on exactly the shards that are active on some rank. One small collective."""
        world, active = self._backend.ranks.gradient, here
        if world.size > 1 and shards:
            flags = upload(here, torch.uint8, world.device)
            dist.all_reduce(flags, dist.ReduceOp.MAX, world.group)
            # No rank has reached a frozen parameter, so only an earlier local backward could tell them apart.
            idle = [shard for shard, is_active in zip(shards, here, strict=True) if not is_active]
            if self._was_put_off or any(shard.param.requires_grad for shard in idle):
                active = active_anywhere(here, flags)
        self._was_put_off = False
        for shard, is_active in zip(shards, active, strict=True):
            if not is_active:
                shard.param.grad = None
            elif shard.param.grad is None:
                # An empty piece gets one too, so that a script's list of gradients is alike on all ranks.
                shard.param.grad = torch.zeros_like(shard.param)

    def before_step(self) -> None:
        """Optimizers expect no gradient on an empty piece, and some kernels cannot be launched on one."""
        for shard in self._empty:
            shard.param.grad = None


def active_anywhere(here: list[bool], of_all_ranks: Tensor) -> list[bool]:
    """`of_all_ranks` holds each flag's maximum. It is read only if this rank cannot tell by itself."""
    return here if all(here) else [bool(flag) for flag in of_all_ranks.tolist()]
