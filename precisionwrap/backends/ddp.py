"""DistributedDataParallel, over weights that are cast on access as FSDP would cast them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from precisionwrap.backends.base import Root
from precisionwrap.backends.single import Single
from precisionwrap.errors import PolicyError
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
        self._trainable: dict[TensorPlan, Tensor] = {}  # the parameters that have a place in DDP's buckets
        self._written: set[TensorPlan] = set()  # by this backward, which is how DDP learns of a gradient
        self._make_buckets([shard for shard in self._outside_units if not shard.plan.starts_frozen])

    def follow_unfreezing(self) -> None:
        """A parameter gets its place when it first trains, and keeps it, since some loops freeze at every step."""
        wanted = [s for s in self._outside_units if s.param.requires_grad or s.plan in self._trainable]
        if len(wanted) > len(self._trainable):
            self._make_buckets(wanted)

    def _make_buckets(self, shards: list[Shard]) -> None:
        if self.reducer.diverts or not shards:
            return
        ensure_group(self.ranks.all)
        if isinstance(self.root, DistributedDataParallel):
            self.root._remove_autograd_hooks()
        self._trainable = {shard.plan: shard.param for shard in shards}
        # DDP takes the parameters that require a gradient.
        with _requiring_grad({s.param: s.plan in self._trainable for s in self._outside_units}):
            self.root = ddp = DistributedDataParallel(
                Root(self.model),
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
            with _requiring_grad(dict.fromkeys(unused, True)):  # some may be frozen for now
                torch.autograd.backward(unused, [torch.zeros_like(param) for param in unused])

    def final_gradients(self, unit: Unit, shards: list[Shard]) -> list[Shard]:
        return []  # they lie in DDP's buckets, which are complete only at the end, and are never freed

    def _gradient_reaches(self, tensor: TensorPlan) -> None:
        super()._gradient_reaches(tensor)
        if tensor not in self._trainable and not self.reducer.diverts:
            raise PolicyError(
                f"{tensor.name} was unfrozen, and has a gradient before the model itself has been called again, so "
                "ddp cannot average it. Call the model, or a method named in wrap_model(..., methods=[...])."
            )
        # `torch.autograd.grad` reaches a parameter too, but tells DDP nothing.
        if tensor in self._trainable and torch_private.backward_reaches((self._trainable[tensor],)):
            self._written.add(tensor)

    def abandon_backward(self) -> None:
        super().abandon_backward()
        if self._trainable:
            dist.barrier(self.ranks.gradient.group)  # buckets that were sent are still being written to
            self._buckets._reset_state()


@contextmanager
def _requiring_grad(flags: dict[Tensor, bool]) -> Iterator[None]:
    switched = [param for param, flag in flags.items() if param.requires_grad != flag]
    for param in switched:
        param.requires_grad_(not param.requires_grad)
    try:
        yield
    finally:
        for param in switched:
            param.requires_grad_(not param.requires_grad)


def _reduce_bucket(reducer: Reducer, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return reducer.average_bucket(bucket.buffer())
