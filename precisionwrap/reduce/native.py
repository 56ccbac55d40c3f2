"""The usual way to reduce: DDP's all-reduce and FSDP's reduce-scatter, in the policy's `reduce_dtype`."""

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.ranks.meeting import Meetings
from precisionwrap.reduce.interface import Reducer, Show
from precisionwrap.reduce.micro_batches import MicroBatchSum
from precisionwrap.shards.shard import Shard

PIECE = 1 << 26  # the most elements that one all-reduce of DDP's carries


class NativeReducer(Reducer):
    """Each rank's gradient is cast to `dtype`, divided by the number of ranks, and summed in `dtype`.

    DDP and both FSDPs do most of that themselves. What is here fills their gaps.
    """

    def attach(self, trainable: list[Shard], whole: list[Shard], show: Show, meetings: Meetings) -> None:
        self.micro_batches = MicroBatchSum(trainable, self.policy)

    def average_whole(self, shards: list[Shard]) -> None:
        """One all-reduce for all of them. A unit for each would triple the collectives."""
        for shard in shards:
            if shard.param.grad is None:  # other ranks may have used it
                shard.param.grad = torch.zeros_like(shard.param)
        if shards and self.group.size > 1:
            grads = [grad for shard in shards if (grad := shard.grad) is not None]
            sent = torch.cat([grad.to(self.dtype) for grad in grads]).div_(self.group.size)
            dist.all_reduce(sent, group=self.group.group)
            torch_private.foreach_copy_(grads, sent.split([len(grad) for grad in grads]))

    def average_bucket(self, grads: Tensor) -> torch.futures.Future[Tensor]:
        """Begin to average one of DDP's buckets in place, while backward goes on."""
        # DDP's first backward has one bucket for the whole model, which must not be widened all at once.
        *earlier, last = grads.split(PIECE)
        for piece in earlier:
            sent = piece.to(self.dtype).div_(self.group.size)
            dist.all_reduce(sent, group=self.group.group)
            piece.copy_(sent)
        sent = last.to(self.dtype).div_(self.group.size)

        def finish(done: torch.futures.Future[object]) -> Tensor:
            done.wait()  # raises if the collective has failed
            last.copy_(sent)
            return grads

        return dist.all_reduce(sent, group=self.group.group, async_op=True).get_future().then(finish)
