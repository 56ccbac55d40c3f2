"""DistributedDataParallel, over weights that are cast on access as FSDP would cast them."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from precisionwrap.backends.single import Single
from precisionwrap.internals import torch_private, versions
from precisionwrap.plan.plan import TensorPlan, Unit
from precisionwrap.ranks.startup import ensure_group
from precisionwrap.reduce.interface import Reducer
from precisionwrap.shards.shard import Shard


class Ddp(Single):
    """DDP prepares its reducer in forward, and expects exactly one backward. Here each backward prepares it,
    so that gradients are averaged whichever way they come."""

    keeps_gradient_memory = True

    def finish(self, shards: list[Shard]) -> None:
        super().finish(shards)
        self._trainable = (
            {} if self.reducer.diverts else {shard.plan: shard.param for shard in self._outside_units}
        )
        self._written: set[TensorPlan] = set()  # by this backward, which is how DDP learns of a gradient
        if not self._trainable:
            return
        ensure_group(self.ranks.all)
        self.root = ddp = DistributedDataParallel(
            self.root,
            process_group=self.ranks.gradient.group,
            init_sync=False,  # loading has done it
            gradient_as_bucket_view=True,
        )
        versions.stop_buffer_sync(ddp)
        ddp.require_backward_grad_sync = False
        self._buckets = ddp.reducer  # torch's own object that fills the buckets and sends them
        if any(param.dtype != self.reducer.dtype for param in self._trainable.values()):
            ddp.register_comm_hook(self.reducer, _reduce_bucket)

    def begin_backward(self, sync: bool) -> None:
        super().begin_backward(sync)
        self._written.clear()
        if sync and self._trainable:
            self._buckets._rebuild_buckets()
            self._buckets.prepare_for_backward([])

    def reduce(self) -> None:
        # DDP waits for every parameter, so send zeros for those that this rank did not use. Unlike
        # `find_unused_parameters`, this walks no graph, adds no collective and suits reentrant checkpointing.
        if unused := [param for tensor, param in self._trainable.items() if tensor not in self._written]:
            torch.autograd.backward(unused, [torch.zeros_like(param) for param in unused])

    def final_gradients(self, unit: Unit, shards: list[Shard]) -> list[Shard]:
        return []  # they lie in DDP's buckets, which are complete only at the end, and are never freed

    def _gradient_reaches(self, tensor: TensorPlan) -> None:
        super()._gradient_reaches(tensor)
        # `torch.autograd.grad` reaches a parameter too, but writes nothing.
        if tensor in self._trainable and torch_private.backward_reaches((self._trainable[tensor],)):
            self._written.add(tensor)

    def abandon_backward(self) -> None:
        super().abandon_backward()
        if self._trainable:
            dist.barrier(self.ranks.gradient.group)  # buckets that were sent are still being written to
            self._buckets._reset_state()


def _reduce_bucket(reducer: Reducer, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return reducer.average_bucket(bucket.buffer())
