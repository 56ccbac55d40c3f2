"""The groups of ranks that train one model, each named for what it is used for."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.ranks.group import Group


@dataclass(frozen=True)
class Ranks:
    """Code asks for the group that it means. Under plain data parallelism the first three are the same ranks."""

    all: Group  # they wrap, save and load together, and hear of each other's errors
    data: Group  # each reads another share of the data, so a loss is averaged over them
    gradient: Group  # their gradients are added up
    context: Group  # they read the same data, and each takes a slice of every sequence
    sharers: Group  # together they hold one copy of the sharded weights
    replicas: Group  # each holds the same shards as this rank

    @classmethod
    def unsharded(cls, world: Group, context: int = 1) -> "Ranks":
        """Every rank holds the whole model, and `context` consecutive ones share a sequence. Collective."""
        alone = Group(world.device)
        neighbours, data = (alone, world) if context == 1 else _context_and_data(world, context)
        return cls(all=world, data=data, gradient=world, context=neighbours, sharers=alone, replicas=world)

    def sharded_over(self, mesh: DeviceMesh) -> "Ranks":
        """The model is sharded along the last dimension of a 1-D or (replicate, shard) mesh."""
        device = self.all.device
        groups = [Group.of(group, device) for group in mesh.get_all_groups()]
        return replace(self, sharers=groups[-1], replicas=groups[0] if mesh.ndim == 2 else Group(device))


# A process group holds sockets or device memory, so all models share those of one size.
_made: WeakKeyDictionary[dist.ProcessGroup, dict[int, tuple[dist.ProcessGroup, ...]]] = WeakKeyDictionary()


def _context_and_data(world: Group, size: int) -> tuple[Group, Group]:
    """Even a context of all ranks gets a process group of its own, or its trades would mix with the backend's."""
    assert world.group is not None
    made = _made.setdefault(world.group, {})
    if size not in made:
        ranks = dist.get_process_group_ranks(world.group)
        neighbours = [ranks[start : start + size] for start in range(0, world.size, size)]
        strided = [ranks[start::size] for start in range(size)]
        made[size] = _own_group(neighbours, world), _own_group(strided, world)
    context, data = made[size]
    return Group.of(context, world.device), Group.of(data, world.device)


def _own_group(partition: list[list[int]], world: Group) -> dist.ProcessGroup:
    if world.size == dist.get_world_size():
        return dist.new_subgroups_by_enumeration(partition)[0]
    # The ranks outside the mesh are not here to take part.
    mine = next(members for members in partition if dist.get_rank() in members)
    return dist.new_group(mine, use_local_synchronization=True)
