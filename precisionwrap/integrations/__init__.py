"""Other people's training loops. Importing this package loads none of them."""

from typing import TypeVar

from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.policy.sources import BackendSource, PolicySource

AnyTrainer = TypeVar("AnyTrainer")
AnyAccelerator = TypeVar("AnyAccelerator")


def wrap_trainer(
    trainer: AnyTrainer,
    policy: PolicySource,
    backend: BackendSource = "auto",
    *,
    mesh: DeviceMesh | None = None,
) -> AnyTrainer:
    """Put a built `transformers.Trainer`, or any subclass such as trl's, under a policy. Collective.

    The trainer is changed in place and returned. `trainer.model` stays your own object, and is wrapped when it
    is first trained or evaluated. The other arguments are those of `wrap_model`.
    """
    from precisionwrap.integrations.trainer.setup import put_under_policy

    put_under_policy(trainer, policy, backend, mesh)
    return trainer


def wrap_accelerator(
    accelerator: AnyAccelerator,
    policy: PolicySource,
    backend: BackendSource = "auto",
    *,
    mesh: DeviceMesh | None = None,
) -> AnyAccelerator:
    """Put every model and optimizer that an `accelerate.Accelerator` goes on to prepare under a policy. Collective.

    The accelerator is changed in place and returned. The other arguments are those of `wrap_model`.
    """
    from precisionwrap.integrations.accelerate.setup import put_under_policy

    put_under_policy(accelerator, policy, backend, mesh)
    return accelerator
