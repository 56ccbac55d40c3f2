"""What any accelerator leaves to a session, be it a Trainer's or a script's: backward and clipping."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.errors import PolicyError
from precisionwrap.integrations import requirements
from precisionwrap.integrations.accelerate.groups import GroupedAccelerator, refuse_dispatching
from precisionwrap.integrations.session import Session
from precisionwrap.internals import torch_private
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.policy.sources import BackendSource, PolicySource, load_policy, read_backend
from precisionwrap.ranks.startup import connect


def start_session(
    accelerator: Accelerator,
    policy: PolicySource,
    backend: BackendSource,
    mesh: DeviceMesh | None,
    *,
    optimizers: Callable[[], Sequence[WrappedOptimizer]],
    caller: str,
    to_use_cpus: str,
) -> Session:
    """Read the user's settings, and check that the session has the accelerator's ranks and device. Collective.

    `caller` is the function that the user called, and `to_use_cpus` its framework's setting. Errors name them.
    """
    world = connect(mesh)
    with world.together():
        policy, backend = load_policy(policy), read_backend(backend, world.size)
        requirements.refuse_reproducible(policy, caller)
        refuse_dispatching(accelerator, backend.context)
        way_out = f"Give the mesh every rank, and on CPUs {to_use_cpus}."
        requirements.require_same_ranks(world, accelerator.device, accelerator.num_processes, way_out)
    return Session(policy, backend, world, optimizers, mesh)


class SessionAccelerator(Accelerator):
    """Data loaders, gathering, schedulers and trackers stay with accelerate."""

    session: Session

    @classmethod
    def take_over(cls, accelerator: Any, session: Session) -> None:
        """Change a built accelerator in place. From now on it adds no autocast and no scaler."""
        if not isinstance(accelerator, cls):
            own = type(accelerator)
            accelerator.__class__ = cls if own is Accelerator else type(own.__name__, (cls, own), {})
        accelerator.session, accelerator.native_amp, accelerator.scaler = session, False, None
        if session.backend.context > 1:
            GroupedAccelerator.form_groups(accelerator, session.backend.context)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps = self.gradient_accumulation_steps  # Trainer sets it to 1, and divides by itself
        # Under sync_each_batch, accelerate leaves out the no_sync by which update_in_backward knows to wait.
        with self.session.no_sync(enabled=not self.sync_gradients):
            self.session.backward(loss if steps == 1 else loss / steps, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        self.session.unscale()

    # Wrapping has made torch's own functions exact. They also take tensors from outside the policy.

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        nn.utils.clip_grad_value_(parameters, clip_value)

    def _compiled_as_asked(self, model: nn.Module) -> Any:
        plugin = self.state.dynamo_plugin
        if plugin.backend == DynamoBackend.NO or torch_private.uncompiled(model) is not model:
            return model
        if plugin.use_regional_compilation:
            raise PolicyError(
                "Regional compilation would train a copy of the wrapped model. Turn it off, and call "
                "`block.compile()` on each block before training."
            )
        return torch.compile(model, **plugin.to_kwargs())
