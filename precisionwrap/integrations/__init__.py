"""Other people's training loops. Importing this package loads none of them."""

from typing import TypeVar

from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.policy.sources import BackendSource, PolicySource

AnyTrainer = TypeVar("AnyTrainer")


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
