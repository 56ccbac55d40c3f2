"""The interface of a backend, and with it the backend of one process."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.backends.cast_on_access import Caster
from precisionwrap.base.world import World
from precisionwrap.plan.plan import Plan, TensorPlan, Unit
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.shards.shard import Shard


class Root(nn.Module):
    """What torch's wrappers wrap. `generate` enters by the same forward, so the root unit is gathered for it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Backend:
    """Holds every weight whole, and casts it on access. The others override what they do differently.

    `wrap_model` calls `place` for each unit, inner before outer, and then `finish`.
    """

    is_sharded: ClassVar[bool] = False
    keeps_shapes: ClassVar[bool] = True
    to_plain: Any = None  # a function, if modules cannot use a whole weight as it is stored

    def __init__(
        self, model: nn.Module, policy: Policy, config: BackendConfig, world: World, mesh: DeviceMesh | None
    ) -> None:
        self.policy, self.config, self.world = policy, config, world
        self.root: nn.Module = Root(model)
        self.caster = Caster(self.to_plain)
        self.shards: list[Shard] = []
        self.layout = config.name
        self.shard_count = 1  # how many ranks share one copy of the weights

    @classmethod
    def adjust(cls, plan: Plan) -> None:
        """Add this backend's own limits to the plan."""

    def place(self, unit: Unit) -> list[Shard]:
        """Shard a unit whose tensors have just been given memory. Returns a shard for each parameter."""
        return [self._whole(tensor) for tensor in unit.params]

    def finish(self, shards: list[Shard]) -> None:
        self.shards = shards

    def forward(self, call: Callable[[], Any], sync: bool) -> Any:
        """Run `call` with compute weights in place. Without `sync`, backward may leave gradients local."""
        with self.caster.forward():
            return self.root(call)

    def begin_backward(self, sync: bool) -> None:
        """Called before the first weight's gradient is computed."""

    def reduce(self) -> None:
        """Finish averaging gradients over ranks: after a backward, or in place of the one that never synced."""

    def release(self) -> None:
        """Drop gathered weights, which a change to the shards would leave stale."""

    def take_route(self) -> int:
        """A small hash of the units called since the last call. Ranks that differ have mixed up weights."""
        return 0

    def _whole(self, tensor: TensorPlan, unwrap: Callable[[Tensor], Tensor] = lambda t: t) -> Shard:
        param = tensor.get()
        assert isinstance(param, nn.Parameter)
        shard = Shard(tensor, param, start=0, owner=self.world.rank == 0, unwrap=unwrap)
        self.caster.manage(shard)
        return shard
