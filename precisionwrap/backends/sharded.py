"""What FSDP1 and FSDP2 share: the mesh, the tensors left whole, and the check that ranks keep in step."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from precisionwrap.backends.base import Backend
from precisionwrap.base import torch_private
from precisionwrap.base.world import World, ensure_group
from precisionwrap.errors import PolicyError
from precisionwrap.policy import BackendConfig, Policy


class ShardedBackend(Backend):
    is_sharded = True

    def __init__(
        self, model: nn.Module, policy: Policy, config: BackendConfig, world: World, mesh: DeviceMesh | None
    ) -> None:
        super().__init__(model, policy, config, world, mesh)
        ensure_group(world)
        if mesh is None:
            mesh = init_device_mesh(world.device.type, (world.size,))
        elif mesh.ndim == 2 and not mesh.mesh_dim_names:  # FSDP2 insists on names
            names = ("replicate", "shard")
            mesh = DeviceMesh.from_group(
                mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names
            )
        self.mesh = mesh
        self.first_replica = self.mesh.ndim == 1 or self.mesh.get_local_rank(0) == 0
        self.shard_count = self.mesh.shape[-1]
        self.layout = f"{config.name} ({config.shard}, mesh {' x '.join(map(str, self.mesh.shape))})"
        self.units: dict[nn.Module, str] = {}  # each wrapped unit but the root
        self._checked = world.size == 1
        self._route = 0

    def forward(self, call: Callable[[], Any], sync: bool) -> Any:
        output = super().forward(call if self._checked else lambda: self._in_lockstep(call), sync)
        if torch.is_grad_enabled():
            self._route = zlib.crc32(repr(list(self._called())).encode(), self._route)
        else:
            self.release()  # no backward will do it
        return output

    def reduce(self) -> None:
        """One all-reduce for every tensor that is left whole. A unit for each would triple the collectives."""
        whole = [s.grad for s in self.shards if s.plan.whole and s.plan.trainable]
        grads = [grad for grad in whole if grad is not None]
        if grads and self.world.size > 1:
            flat = torch.cat([grad.to(self.policy.reduce_dtype) for grad in grads]).div_(self.world.size)
            dist.all_reduce(flat, group=self.world.group)
            torch_private.foreach_copy_(grads, flat.split([len(grad) for grad in grads]))

    def take_route(self) -> int:
        route, self._route = self._route, 0
        return route % (1 << 24)  # exact in fp32

    def _called(self) -> Iterable[object]:
        """FSDP's own record of the units that forward has called."""
        raise NotImplementedError

    def _in_lockstep(self, call: Callable[[], Any]) -> Any:
        """Run the first forward with a roll call before each gather.

        Ranks that call different units would hang, or assemble one unit from the shards of two.
        """
        names = [*self.units.values(), "the end of forward"]

        @torch.compiler.disable
        def roll_call(index: int) -> None:
            called = self.world.stack(torch.tensor([index], device=self.world.device)).flatten().tolist()
            for rank, other in enumerate(called):
                if other != called[0]:
                    raise PolicyError(
                        f"Rank 0 reached {names[called[0]]} while rank {rank} reached {names[other]}, but "
                        f"{self.config.name} needs every rank to call the same units. Set backend.unused_params "
                        "and leave skipped modules out of backend.units, or use ddp."
                    )

        hooks = [
            unit.register_forward_pre_hook(lambda *_, index=index: roll_call(index), prepend=True)
            for index, unit in enumerate(self.units)
        ]
        try:
            output: Tensor = call()
            roll_call(len(self.units))
        finally:
            for hook in hooks:
                hook.remove()
        self._checked = True
        return output
