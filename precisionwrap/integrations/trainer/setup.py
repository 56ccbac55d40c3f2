"""Putting a built Trainer under a policy."""

import functools
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from transformers import Trainer

from precisionwrap.auto import choose_backend
from precisionwrap.errors import PolicyError, warn
from precisionwrap.integrations import requirements
from precisionwrap.integrations.accelerate.base import start_session
from precisionwrap.integrations.trainer import checks, trl
from precisionwrap.integrations.trainer.accelerator import TrainerAccelerator
from precisionwrap.integrations.trainer.policy_trainer import PolicyTrainer
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.policy.sources import BackendSource, PolicySource
from precisionwrap.runtime.runtime import is_wrapped

SUPPORTED = ">=5.17,<6"


def put_under_policy(
    trainer: Any, policy: PolicySource, backend: BackendSource, mesh: DeviceMesh | None
) -> None:
    if not isinstance(trainer, Trainer):
        raise PolicyError(
            f"trainer is a {type(trainer).__module__}.{type(trainer).__name__}. Pass a transformers.Trainer. For "
            "Lightning use precisionwrap.integrations.lightning.PolicyStrategy, and for your own loop wrap_model."
        )
    overridden = [name for name in vars(PolicyTrainer) if not name.startswith(("__", "_policy"))]
    requirements.require_version("transformers", SUPPORTED, Trainer, overridden)
    if isinstance(trainer, PolicyTrainer) or is_wrapped(trainer.model):
        raise PolicyError(
            "The trainer, or its model, is under a policy already. Call wrap_trainer once, on a trainer with a "
            "plain model. To go on with a model from another trainer, call save_model there and load it again."
        )
    checks.refuse_other_owners(trainer)
    session = start_session(
        trainer.accelerator,
        policy,
        backend,
        mesh,
        optimizers=lambda: _optimizers_of(trainer),
        caller="wrap_trainer",
        to_use_cpus="set use_cpu=True",
    )
    policy, world = session.policy, session.world
    session.backend = choose_backend(session.backend, trainer.model, policy, world, mesh)
    with world.together():
        checks.agreed_max_norm(policy, trainer.args.max_grad_norm)
        checks.refuse_unsplittable(trainer, session.backend.context)
        trl.refuse_unsupported(trainer, policy, session.backend)

    # PolicyTrainer goes between the user's class and Trainer, so what a subclass overrides still comes first.
    own = type(trainer)
    bases = (PolicyTrainer,) if own is Trainer else (own, PolicyTrainer)
    trainer.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    trainer._policy_session = session
    TrainerAccelerator.take_over(trainer.accelerator, session)
    trainer.gather_function = functools.partial(  # Trainer has taken the plain accelerator's
        trainer.accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
    )
    if (
        policy.update_in_backward
        and policy.clip.max_growth
        and trainer.args.max_grad_norm
        and world.rank == 0
    ):
        warn(
            "update_in_backward cannot clip to Trainer's default max_grad_norm of 1.0, so clip.max_growth stands "
            "in for it."
        )
    if trl.precomputes(trainer):
        trainer._policy_wrap()
        trl.precompute_again(trainer, policy)


def _optimizers_of(trainer: Any) -> list[WrappedOptimizer]:
    return [trainer.optimizer] if isinstance(trainer.optimizer, WrappedOptimizer) else []
