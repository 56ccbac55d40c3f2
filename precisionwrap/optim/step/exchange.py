"""Moving tensors between the ranks that hold their shards and the one rank that works on them whole."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from precisionwrap.ranks.group import Group, pack, unpack
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


class Place(NamedTuple):
    """A rank, by which copy of the weights it helps to hold, and which shard of that copy it has."""

    replica: int
    shard: int


@dataclass(frozen=True, eq=False)
class Placement:
    """How some tensors lie on the ranks."""

    world: Group
    sharers: Group  # the ranks that hold one copy together with this one
    replicas: Group  # the ranks that hold the same shard as this one
    ranges: Mapping[Shard, list[slice]]  # of each flattened tensor, for each of the sharers

    @property
    def here(self) -> Place:
        return Place(self.replicas.rank, self.sharers.rank)

    def holders(self, shard: Shard) -> list[Place]:
        """The ranks that have some of the tensor's elements."""
        ranges = self.ranges[shard]
        places = itertools.product(range(self.replicas.size), range(self.sharers.size))
        return [Place(replica, i) for replica, i in places if ranges[i].start < ranges[i].stop]


def gather_placements(runtime: Runtime) -> list[Placement]:
    """That of the sharded tensors, and that of those which are whole on every rank. Collective."""
    world, shards = runtime.ranks.all, runtime.gradients.trainable
    alone = Group(world.device)
    split, sharers, replicas = [], alone, world
    if runtime.ranks.sharers.size > 1:
        split = [shard for shard in shards if shard.plan.whole is None]
        sharers, replicas = runtime.ranks.sharers, runtime.ranks.replicas
    everyones = sharers.gather([slice(shard.start, shard.stop) for shard in split])
    ranges = {shard: [theirs[i] for theirs in everyones] for i, shard in enumerate(split)}
    whole = {shard: [slice(0, shard.plan.numel)] for shard in shards if shard not in ranges}
    return [Placement(world, sharers, replicas, ranges), Placement(world, alone, world, whole)]


def all_to_all(send: Sequence[Sequence[Tensor]], receive: Sequence[Sequence[Tensor]], world: Group) -> None:
    """Copy this rank's `send[other]` into the other's `receive[this]`, for all pairs in one collective."""
    sizes_out, sizes_in = ([sum(t.nbytes for t in tensors) for tensors in side] for side in (send, receive))
    outgoing = pack([tensor for tensors in send for tensor in tensors], world.device)
    incoming = outgoing.new_empty(sum(sizes_in))
    dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, group=world.group)
    unpack(incoming, [tensor for tensors in receive for tensor in tensors])
