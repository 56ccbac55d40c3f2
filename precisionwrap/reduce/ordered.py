"""`reproducible`: adding gradients in the order of their micro-batches, whichever ranks computed them.

An all-reduce adds in an order that depends on the number of ranks. Here ranks only exchange their gradients, in
the dtype that they were computed in. Each then adds up one range of the elements in fp32, rank after rank.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private, versions
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.ranks.group import Group
from precisionwrap.shards.shard import Shard

BUCKET = 1 << 22  # tensors that every rank holds whole travel about this many elements at a time
SMALL = 1 << 23  # up to this many elements from all ranks together, each rank adds up all of a bucket


@dataclass(eq=False)
class Bucket:
    """Tensors whose gradients travel together, and lie in one flat tensor on each rank."""

    shards: list[Shard]
    offsets: list[int]  # of each shard in the flat tensor
    size: int  # of the flat tensor
    is_whole: bool = False  # otherwise the flat tensor is this rank's share of a sharded unit
    is_split: bool = False  # whole, but each rank adds up only its share, and the shares are then gathered
    total: Tensor | None = field(default=None, init=False)  # the fp32 sum of what this rank adds up

    @property
    def storage(self) -> torch.dtype:
        return self.shards[0].plan.storage

    def views(self, flat: Tensor) -> Iterator[tuple[Shard, Tensor]]:
        for shard, offset in zip(self.shards, self.offsets, strict=True):
            yield shard, flat[offset : offset + shard.stop - shard.start]


class _Exchange(NamedTuple):
    bucket: Bucket
    sent: Tensor  # held until the collective is done with it
    rows: Tensor  # one from each rank
    work: Any


class OrderedSum:
    """From `begin` to `end` it holds the sums, and `.grad` only what autograd has just written.

    At other times `.grad` shows the sums, rounded once. `show` is how a backend sets it from a flat tensor.
    """

    def __init__(self, world: Group, show: Callable[[Bucket, Tensor | None], None]) -> None:
        self._world, self._show = world, show
        self._buckets: list[Bucket] = []
        self.is_open = False
        self._syncs = True
        self._written: set[TensorPlan] = set()
        self._unsent: deque[Bucket] = deque()  # the whole ones
        self._in_flight: deque[_Exchange] = deque()
        self._gathering: dict[Bucket, tuple[Tensor, Any]] = {}

    def add_unit(self, shards: list[Shard], offsets: list[int], size: int) -> Bucket:
        """For a sharded unit, whose backend will call `send`."""
        self._buckets.append(Bucket(shards, offsets, size))
        return self._buckets[-1]

    def add_whole(self, shards: Sequence[Shard]) -> None:
        """For tensors to whose own `.grad` autograd writes. Backward tends to reach the last ones first."""
        runs: list[list[Shard]] = []
        filling: dict[tuple[torch.dtype, torch.dtype], tuple[list[Shard], int]] = {}
        for shard in reversed(shards):
            kind = shard.plan.storage, shard.plan.compute
            run, size = filling.pop(kind, ([], 0))
            run.append(shard)
            if size + shard.plan.numel >= BUCKET:
                runs.append(run)
            else:
                filling[kind] = run, size + shard.plan.numel
        self._buckets += map(self._whole_bucket, runs + [run for run, _ in filling.values()])

    def _whole_bucket(self, shards: list[Shard]) -> Bucket:
        *offsets, size = accumulate((shard.plan.numel for shard in shards), initial=0)
        ranks = self._world.size
        is_split = ranks > 1 and size * ranks > SMALL
        return Bucket(shards, offsets, size + (-size % ranks if is_split else 0), True, is_split)

    # One backward

    def begin(self, sync: bool) -> None:
        """Without `sync`, a split bucket ends up showing only this rank's share, and zeros elsewhere."""
        self.is_open, self._syncs = True, sync
        self._written.clear()
        self._unsent = deque(bucket for bucket in self._buckets if bucket.is_whole)
        for bucket in self._buckets:
            self._resume(bucket)
            self._show(bucket, None)

    def note_write(self, tensor: TensorPlan) -> None:
        if tensor in self._written:
            raise PolicyError(
                f"The gradient of {tensor.name} arrives in several parts in one backward, and reproducible cannot "
                "add those in one order on every backend. Reentrant checkpointing does that to a weight that it "
                "uses twice: set use_reentrant=False."
            )
        self._written.add(tensor)

    def send_what_is_written(self) -> None:
        """Send whole buckets while backward goes on. They go in one order, whatever each rank has used."""
        while self._unsent and all(shard.plan in self._written for shard in reversed(self._unsent[0].shards)):
            self._send_whole(self._unsent.popleft())

    def send(self, bucket: Bucket, grads: Tensor) -> None:
        """Begin to exchange this rank's gradients: a flat tensor, with one share after another if it has any."""
        ranks, group = self._world.size, self._world.group
        if ranks == 1:
            rows, work = grads, None
        elif bucket.is_whole and not bucket.is_split:
            rows = grads.new_empty(ranks * len(grads))
            work = versions.all_gather(rows, grads, group, async_op=True)
        else:
            rows = torch.empty_like(grads)
            work = dist.all_to_all_single(rows, grads, group=group, async_op=True)
        self._in_flight.append(_Exchange(bucket, grads, rows.view(ranks, len(rows) // ranks), work))
        # The latest exchange overlaps the next part of backward.
        while len(self._in_flight) > (ranks > 1):
            self._add(self._in_flight.popleft())

    def end(self) -> None:
        while self._unsent:
            self._send_whole(self._unsent.popleft())
        while self._in_flight:
            self._add(self._in_flight.popleft())
        self._close()

    def abandon(self) -> None:
        """After a backward that raised at the same point on every rank."""
        while self._in_flight:
            self._in_flight.popleft().work.wait()
        if self.is_open:
            self._close()

    def forget(self) -> None:
        """Free the sums. `.grad` stays as it is."""
        for bucket in self._buckets:
            bucket.total = None

    def _resume(self, bucket: Bucket) -> None:
        """Go on from the earlier sum, except where `.grad` has since been cleared, clipped or set."""
        flat, earlier = self._flat_gradients(bucket, bucket.storage), bucket.total
        if flat is None:
            bucket.total = None
            return
        shown = self._share(flat) if bucket.is_split else flat
        bucket.total = shown.to(torch.float32, copy=bucket.is_split)
        if earlier is not None and shown.dtype != torch.float32:
            torch.where(earlier.to(shown.dtype) == shown, earlier, bucket.total, out=bucket.total)

    def _send_whole(self, bucket: Bucket) -> None:
        compute = bucket.shards[0].plan.compute
        flat = self._flat_gradients(bucket, compute)
        self._show(bucket, None)
        if flat is None:  # other ranks may have used these tensors
            flat = torch.zeros(bucket.size, dtype=compute, device=self._world.device)
        self.send(bucket, flat)

    def _add(self, exchange: _Exchange) -> None:
        bucket = exchange.bucket
        if exchange.work is not None:
            exchange.work.wait()
        if bucket.total is None:
            bucket.total = torch.zeros_like(exchange.rows[0], dtype=torch.float32)
        for row in exchange.rows:
            bucket.total.add_(row)
        if bucket.is_split and self._syncs:
            flat = exchange.rows.new_empty(bucket.size, dtype=bucket.storage)
            work = versions.all_gather(
                flat, bucket.total.to(bucket.storage), self._world.group, async_op=True
            )
            self._gathering[bucket] = flat, work

    def _close(self) -> None:
        self.is_open = False
        for bucket in self._buckets:
            if bucket.total is None:
                continue
            if bucket in self._gathering:
                flat, work = self._gathering.pop(bucket)
                work.wait()
            elif bucket.is_split:
                flat = bucket.total.new_zeros(bucket.size, dtype=bucket.storage)
                self._share(flat).copy_(bucket.total)
            else:
                flat = bucket.total.to(bucket.storage)
            self._show(bucket, flat)
            if flat.dtype == torch.float32:  # `.grad` holds every bit
                bucket.total = None

    def _flat_gradients(self, bucket: Bucket, dtype: torch.dtype) -> Tensor | None:
        """A copy of the bucket's `.grad`s, with zeros for padding and for absent ones. `None` if all are absent."""
        grads = {shard: grad for shard in bucket.shards if (grad := shard.grad) is not None}
        if not grads:
            return None
        is_covered = sum(map(len, grads.values())) == bucket.size
        flat = (torch.empty if is_covered else torch.zeros)(
            bucket.size, dtype=dtype, device=self._world.device
        )
        views = [view for shard, view in bucket.views(flat) if shard in grads]
        torch_private.foreach_copy_(views, list(grads.values()))
        return flat

    def _share(self, flat: Tensor) -> Tensor:
        return flat.view(self._world.size, -1)[self._world.rank]
