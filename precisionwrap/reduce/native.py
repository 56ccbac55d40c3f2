"""How gradients are averaged over ranks. Every backend is handed the same one."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.internals import torch_private
from precisionwrap.ranks.group import Group

PIECE = 1 << 26  # the most elements that one all-reduce of DDP's carries


@dataclass(frozen=True)
class Reduction:
    """Each rank's gradient is cast to `dtype`, divided by the number of ranks, and summed in `dtype`.

    The FSDPs do that themselves for what they shard, and are given only `dtype`. With `ordered`, no backend
    reduces anything: each hands its gradients to an `OrderedSum`.
    """

    dtype: torch.dtype
    world: Group
    ordered: bool = False

    def start(self, grads: Tensor) -> torch.futures.Future[Tensor]:
        """Begin to average a flat tensor in place, while backward goes on."""
        # DDP's first backward has one bucket for the whole model, which must not be widened all at once.
        *earlier, last = grads.split(PIECE)
        for piece in earlier:
            sent = piece.to(self.dtype).div_(self.world.size)
            dist.all_reduce(sent, group=self.world.group)
            piece.copy_(sent)
        sent = last.to(self.dtype).div_(self.world.size)

        def finish(done: torch.futures.Future[object]) -> Tensor:
            done.wait()  # raises if the collective has failed
            last.copy_(sent)
            return grads

        return dist.all_reduce(sent, group=self.world.group, async_op=True).get_future().then(finish)

    def average(self, grads: list[Tensor]) -> None:
        """Average small flat tensors in place, in one collective."""
        if grads and self.world.size > 1:
            sent = torch.cat([grad.to(self.dtype) for grad in grads]).div_(self.world.size)
            dist.all_reduce(sent, group=self.world.group)
            torch_private.foreach_copy_(grads, sent.split([len(grad) for grad in grads]))
