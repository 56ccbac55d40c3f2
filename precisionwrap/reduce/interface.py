"""What backends and the gradients' state expect of a way to add gradients up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group
from precisionwrap.ranks.meeting import Meetings
from precisionwrap.reduce.micro_batches import MicroBatchSum
from precisionwrap.shards.shard import Shard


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


# How a backend makes each `.grad` in a bucket a view of a flat tensor, or `None`.
Show = Callable[[Bucket, Tensor | None], None]


class Reducer(ABC):
    """Adds up one model's gradients, over ranks and over a step's micro-batches.

    A backward calls `begin`, then `note_write` for each parameter, then `collect`, and at last `average_whole`
    if it syncs. One that raised calls `abandon`. The methods that do nothing here are for subclasses to use.
    """

    # Whether backends must keep DDP and FSDP from reducing, and hand each sharded unit's gradients to `send`.
    diverts: ClassVar[bool] = False
    micro_batches: MicroBatchSum

    def __init__(self, policy: Policy, group: Group) -> None:
        self.policy, self.dtype, self.group = policy, policy.reduce_dtype, group
        self.is_open = False  # whether a backward is under way whose gradients are diverted

    @abstractmethod
    def attach(self, trainable: list[Shard], whole: list[Shard], show: Show, meetings: Meetings) -> None:
        """Meet the model. `whole` are those of the trainable tensors that no FSDP unit holds."""

    # What it asks of the training loop. Each raises a `PolicyError` if the sum could not be taken as promised.

    def check_averaging(self, average: bool) -> None:
        """The next backward averages over ranks, or else sums."""

    def note_forward(self, forward: object) -> None:
        """Backward has reached the output of the model's call that `forward` stands for."""

    def count_together(self, event: str) -> None:
        """This rank has come to the next `event` of its step, such as "a backward". It may be collective."""

    def end_of_micro_batches(self, had_backward: bool) -> None:
        """The loop is about to use the gradients. It may be collective."""

    # One backward

    def begin(self, sync: bool) -> None:
        """Without `sync`, the gradients may stay local."""

    def note_write(self, tensor: TensorPlan) -> None:
        """Autograd is about to write this parameter's gradient."""

    def send_what_is_written(self) -> None:
        """A chance to start collectives for the whole tensors, while backward goes on."""

    def collect(self) -> None:
        """Autograd has written all that it will."""

    def average_whole(self, shards: list[Shard]) -> None:
        """On FSDP, finish the gradients of the tensors that no unit holds."""

    def average_bucket(self, grads: Tensor) -> torch.futures.Future[Tensor]:
        """On DDP, reduce a bucket whose dtype is not `dtype`. It is never called if the reducer `diverts`."""
        raise NotImplementedError

    def abandon(self) -> None:
        """A backward has raised, at the same point on every rank."""

    def end_step(self) -> None:
        """The gradients have been stepped, so their sums can be freed. `.grad` stays as it is."""
        self.micro_batches.reset()

    # Only for a reducer that `diverts`

    def add_unit(self, shards: list[Shard], offsets: list[int], size: int) -> Bucket:
        """Meet a sharded unit, whose share on this rank is a flat tensor of `size` elements."""
        raise NotImplementedError

    def send(self, bucket: Bucket, grads: Tensor) -> None:
        """Take this rank's gradients: a flat tensor, with one rank's share after another if it has shares."""
        raise NotImplementedError
