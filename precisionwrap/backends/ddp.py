"""DistributedDataParallel, over weights that are cast on access as FSDP would cast them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from precisionwrap.backends.base import Backend
from precisionwrap.base.world import ensure_group
from precisionwrap.shards.shard import Shard


class Ddp(Backend):
    def finish(self, shards: list[Shard]) -> None:
        super().finish(shards)
        self._trainable = [shard.param for shard in self.shards if shard.plan.trainable]
        self._arrived: set[int] = set()
        self._armed = False  # whether the reducer expects a backward
        self._ddp: DistributedDataParallel | None = None
        if not self._trainable:
            return
        ensure_group(self.world)
        self.root = self._ddp = DistributedDataParallel(
            self.root,
            process_group=self.world.group,
            init_sync=False,  # loading has done it
            forward_sync_buffers=False,
            gradient_as_bucket_view=True,
        )
        if any(param.dtype != self.policy.reduce_dtype for param in self._trainable):
            self._ddp.register_comm_hook((self.policy.reduce_dtype, self.world), _reduce_bucket)
        arrived = self._arrived
        for param in self._trainable:
            param.register_post_accumulate_grad_hook(lambda p: arrived.add(id(p)))

    def forward(self, call: Callable[[], Any], sync: bool) -> Any:
        if self._ddp is not None and torch.is_grad_enabled():
            self._ddp.require_backward_grad_sync = sync
            self._armed |= sync
            self._arrived.clear()
        return super().forward(call, sync)

    def begin_backward(self, sync: bool) -> None:
        # DDP expects one backward for each forward. `reduce` would catch a second one, but with no overlap.
        if sync and not self._armed:
            self._arm()

    def reduce(self) -> None:
        if not self._armed:
            self._arm()
        # The reducer waits for every parameter, so send zeros for those that this rank did not use. Unlike
        # `find_unused_parameters`, this walks no graph, adds no collective and suits reentrant checkpointing.
        if unused := [param for param in self._trainable if id(param) not in self._arrived]:
            torch.autograd.backward(unused, [torch.zeros_like(param) for param in unused])
        self._armed = False
        self._arrived.clear()

    def _arm(self) -> None:
        if self._ddp is not None:
            self._ddp.reducer._rebuild_buckets()
            self._ddp.reducer.prepare_for_backward([])
            self._armed = True
            self._arrived.clear()


def _reduce_bucket(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    dtype, world = state
    grads = bucket.buffer()
    sent = grads.to(dtype).div_(world.size)
    work = dist.all_reduce(sent, group=world.group, async_op=True)
    return work.get_future().then(lambda _: grads.copy_(sent))
