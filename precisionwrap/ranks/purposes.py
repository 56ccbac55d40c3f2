"""The groups of ranks that train one model, each named for what it is used for."""

from dataclasses import dataclass, replace

from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.ranks.group import Group


@dataclass(frozen=True)
class Ranks:
    """Code asks for the group that it means. Under plain data parallelism the first three are the same ranks."""

    all: Group  # they wrap, save and load together, and hear of each other's errors
    data: Group  # each reads another share of the data, so a loss is averaged over them
    gradient: Group  # their gradients are added up
    sharers: Group  # together they hold one copy of the sharded weights
    replicas: Group  # each holds the same shards as this rank

    @classmethod
    def unsharded(cls, world: Group) -> "Ranks":
        """Every rank holds the whole model."""
        return cls(all=world, data=world, gradient=world, sharers=Group(world.device), replicas=world)

    @classmethod
    def sharded(cls, world: Group, mesh: DeviceMesh) -> "Ranks":
        """The model is sharded along the last dimension of a 1-D or (replicate, shard) mesh."""
        groups = [Group.of(group, world.device) for group in mesh.get_all_groups()]
        replicas = groups[0] if mesh.ndim == 2 else Group(world.device)
        return replace(cls.unsharded(world), sharers=groups[-1], replicas=replicas)
