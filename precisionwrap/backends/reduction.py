"""How gradients are averaged over ranks. Every backend is handed the same one."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.base import torch_private
from precisionwrap.base.world import World


@dataclass(frozen=True)
class Reduction:
    """Each rank's gradient is cast to `dtype`, divided by the number of ranks, and summed in `dtype`.

    The FSDPs do that themselves for what they shard, and are given only `dtype`.
    """

    dtype: torch.dtype
    world: World

    def start(self, grads: Tensor) -> torch.futures.Future[Tensor]:
        """Begin to average a flat tensor in place, while backward goes on."""
        sent = grads.to(self.dtype).div_(self.world.size)
        work = dist.all_reduce(sent, group=self.world.group, async_op=True)
        return work.get_future().then(lambda _: grads.copy_(sent))

    def average(self, grads: list[Tensor]) -> None:
        """Average small flat tensors in place, in one collective."""
        if grads and self.world.size > 1:
            sent = torch.cat([grad.to(self.dtype) for grad in grads]).div_(self.world.size)
            dist.all_reduce(sent, group=self.world.group)
            torch_private.foreach_copy_(grads, sent.split([len(grad) for grad in grads]))
