"""`reproducible`: adding gradients in the order of their micro-batches, whichever ranks computed them.

An all-reduce adds in an order that depends on the number of ranks. Here ranks only exchange their gradients, in
the dtype that they were computed in. Each then adds up one range of the elements in fp32, rank after rank.
"""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private, versions
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.meeting import Meetings
from precisionwrap.reduce.interface import Bucket, Reducer, Show
from precisionwrap.reduce.micro_batches import MicroBatchSum
from precisionwrap.shards.shard import Shard

BUCKET = 1 << 22  # tensors that every rank holds whole travel about this many elements at a time
SMALL = 1 << 23  # up to this many elements from all ranks together, each rank adds up all of a bucket

_SAME_COUNT = (
    "Under reproducible, all ranks must run the same number of micro-batches in a step. Give a rank that has too "
    "few any other one, with its loss multiplied by zero."
)


class _Exchange(NamedTuple):
    bucket: Bucket
    sent: Tensor  # held until the collective is done with it
    rows: Tensor  # one from each rank
    work: Any


class OrderedReducer(Reducer):
    """From `begin` to `collect` it holds the sums, and `.grad` only what autograd has just written.

    At other times `.grad` shows the sums, rounded once.
    """

    diverts = True

    def __init__(self, policy: Policy, group: Group) -> None:
        super().__init__(policy, group)
        self.micro_batches = MicroBatchSum([], policy)  # the buckets' totals are those sums already
        self._buckets: list[Bucket] = []
        self._compares_counts = True  # until the end of the first step
        self._forward: object | None = None  # the call of the model that this backward has reached
        self._syncs = True
        self._written: set[TensorPlan] = set()
        self._unsent: deque[Bucket] = deque()  # the whole ones
        self._in_flight: deque[_Exchange] = deque()
        self._gathering: dict[Bucket, tuple[Tensor, Any]] = {}

    def attach(self, trainable: list[Shard], whole: list[Shard], show: Show, meetings: Meetings) -> None:
        self._show, self._meetings = show, meetings
        self._add_whole(whole)

    def add_unit(self, shards: list[Shard], offsets: list[int], size: int) -> Bucket:
        self._buckets.append(Bucket(shards, offsets, size))
        return self._buckets[-1]

    def _add_whole(self, shards: Sequence[Shard]) -> None:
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
        ranks = self.group.size
        is_split = ranks > 1 and size * ranks > SMALL
        return Bucket(shards, offsets, size + (-size % ranks if is_split else 0), True, is_split)

    # What it asks of the training loop

    def check_averaging(self, average: bool) -> None:
        if average:
            raise PolicyError(
                "reproducible needs optimizer.backward(loss, average=False), where loss is this micro-batch's "
                "part of the whole step's loss. An average over ranks would depend on their number."
            )

    def note_forward(self, forward: object) -> None:
        if not self.is_open:
            return
        if self._forward not in (None, forward):
            raise PolicyError(
                "This loss comes from several calls of the model, whose gradients each backend would add in "
                "its own order, so reproducible cannot hold. Make the calls inside one method of the model, "
                "and name it in wrap_model(..., methods=[...])."
            )
        self._forward = forward

    def count_together(self, event: str) -> None:
        """Every micro-batch is collective here. In the first step, ranks check that they have as many."""
        if self._compares_counts:
            self._meetings.meet(event, _SAME_COUNT)

    def end_of_micro_batches(self, had_backward: bool) -> None:
        self.count_together("the end of the step")
        if had_backward:
            self._compares_counts = False

    # One backward

    def begin(self, sync: bool) -> None:
        """Without `sync`, a split bucket ends up showing only this rank's share, and zeros elsewhere."""
        self.is_open, self._syncs, self._forward = True, sync, None
        self._written.clear()
        self._unsent = deque(bucket for bucket in self._buckets if bucket.is_whole)
        for bucket in self._buckets:
            self._resume(bucket)
            self._show(bucket, None)

    def note_write(self, tensor: TensorPlan) -> None:
        if not self.is_open:
            return
        if tensor in self._written:
            raise PolicyError(
                f"The gradient of {tensor.name} arrives in several parts in one backward, and reproducible cannot "
                "add those in one order on every backend. Reentrant checkpointing does that to a weight that it "
                "uses twice: set use_reentrant=False."
            )
        self._written.add(tensor)

    def send_what_is_written(self) -> None:
        """Send whole buckets while backward goes on. They go in one order, whatever each rank has used."""
        while self.is_open and self._unsent and self._is_written(self._unsent[0]):
            self._send_whole(self._unsent.popleft())

    def _is_written(self, bucket: Bucket) -> bool:
        # Its last tensor is the one that backward tends to reach last, so a look at that usually settles it.
        return all(shard.plan in self._written for shard in reversed(bucket.shards))

    def send(self, bucket: Bucket, grads: Tensor) -> None:
        ranks, group = self.group.size, self.group.group
        if ranks == 1:
            rows, work = grads, None
        elif bucket.is_whole and not bucket.is_split:
            rows = grads.new_empty(ranks * len(grads))
            work = versions.all_gather(rows, grads, group, async_op=True)
        else:
            rows = torch.empty_like(grads)
            work = dist.all_to_all_single(rows, grads, group=group, async_op=True)
        self._in_flight.append(_Exchange(bucket, grads, rows.view(ranks, len(rows) // ranks), work))
        # The latest exchange stays in flight, to overlap the next part of backward. One rank has none to wait for.
        may_stay = 1 if ranks > 1 else 0
        while len(self._in_flight) > may_stay:
            self._add(self._in_flight.popleft())

    def collect(self) -> None:
        while self._unsent:
            self._send_whole(self._unsent.popleft())
        while self._in_flight:
            self._add(self._in_flight.popleft())
        self._close()

    def abandon(self) -> None:
        while self._in_flight:
            self._in_flight.popleft().work.wait()
        if self.is_open:
            self._close()

    def end_step(self) -> None:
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
            # Where `.grad` still shows the earlier sum, go on from all of that sum's bits.
            torch.where(earlier.to(shown.dtype) == shown, earlier, bucket.total, out=bucket.total)

    def _send_whole(self, bucket: Bucket) -> None:
        compute = bucket.shards[0].plan.compute
        flat = self._flat_gradients(bucket, compute)
        self._show(bucket, None)
        if flat is None:  # other ranks may have used these tensors
            flat = torch.zeros(bucket.size, dtype=compute, device=self.group.device)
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
            work = versions.all_gather(flat, bucket.total.to(bucket.storage), self.group.group, async_op=True)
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
            bucket.size, dtype=dtype, device=self.group.device
        )
        views = [view for shard, view in bucket.views(flat) if shard in grads]
        torch_private.foreach_copy_(views, list(grads.values()))
        return flat

    def _share(self, flat: Tensor) -> Tensor:
        return flat.view(self.group.size, -1)[self.group.rank]
