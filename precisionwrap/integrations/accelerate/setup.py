"""Putting a built Accelerator under a policy."""

import functools
import os
from typing import Any

from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DDPCommunicationHookType, DistributedType
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.errors import PolicyError
from precisionwrap.integrations import requirements
from precisionwrap.integrations.accelerate.base import SessionAccelerator, start_session
from precisionwrap.integrations.accelerate.policy_accelerator import PolicyAccelerator
from precisionwrap.policy.sources import BackendSource, PolicySource

SUPPORTED = ">=1.14,<2"


def put_under_policy(
    accelerator: Any, policy: PolicySource, backend: BackendSource, mesh: DeviceMesh | None
) -> None:
    if not isinstance(accelerator, Accelerator):
        raise PolicyError(
            f"accelerator is a {type(accelerator).__name__}. Pass an accelerate.Accelerator, or for a Trainer "
            "use wrap_trainer."
        )
    requirements.require_version("accelerate", SUPPORTED, Accelerator, ["prepare_model", "prepare_optimizer"])
    _refuse_other_owners(accelerator)
    session = start_session(
        accelerator,
        policy,
        backend,
        mesh,
        optimizers=lambda: accelerator.wrapped_optimizers(),
        caller="wrap_accelerator",
        to_use_cpus="pass cpu=True to Accelerator",
    )
    PolicyAccelerator.take_over(accelerator, session)
    _forbid_local_sgd()


@functools.cache
def _forbid_local_sgd() -> None:
    """It averages each parameter over the ranks, which on FSDP hold different parts of it."""
    enter = LocalSGD.__enter__

    def enter_unless_under_a_policy(self: Any) -> Any:
        if self.enabled and isinstance(self.accelerator, SessionAccelerator):
            raise PolicyError(
                "LocalSGD lets each rank step by itself, but under a policy every step takes the mean of all "
                "ranks' gradients. Pass enabled=False. To communicate less, raise gradient_accumulation_steps."
            )
        return enter(self)

    LocalSGD.__enter__ = enter_unless_under_a_policy


def _refuse_other_owners(accelerator: Any) -> None:
    """Anything else that would decide where the weights live, or in which dtype."""
    if isinstance(accelerator, SessionAccelerator):
        raise PolicyError("The accelerator is under a policy already. Call wrap_accelerator once.")
    if PolicyAccelerator.has_prepared(accelerator):
        raise PolicyError(
            "The accelerator has prepared a model or an optimizer already. Call wrap_accelerator before prepare."
        )
    kind, parallelism, ddp = (
        accelerator.distributed_type,
        accelerator.parallelism_config,
        accelerator.ddp_handler,
    )
    to_shard = 'Remove it from the script and from `accelerate config`, and pass backend="fsdp2".'
    conflicts = {
        # On a CPU, accelerate only notes the plugin in its variable.
        "An FSDP plugin is set": (
            kind == DistributedType.FSDP or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true",
            to_shard,
        ),
        "A DeepSpeed plugin is set": (kind == DistributedType.DEEPSPEED, to_shard),
        "A Megatron-LM plugin is set": (kind == DistributedType.MEGATRON_LM, to_shard),
        "parallelism_config is set": (
            parallelism is not None and parallelism.total_size > 1,
            "Remove it. For hybrid sharding, pass a (replicate, shard) mesh.",
        ),
        "mixed_precision is fp8": (
            accelerator.mixed_precision == "fp8",
            "Turn it off, and use the fp8 policy.",
        ),
        "DDP has a comm_hook": (
            ddp is not None and ddp.comm_hook != DDPCommunicationHookType.NO,
            "Remove it, and set the policy's reduce_dtype.",
        ),
        "save_on_each_node is set": (
            accelerator.project_configuration.save_on_each_node,
            "Remove it, and save to a folder that all nodes see.",
        ),
    }
    for cause, (found, way_out) in conflicts.items():
        if found:
            raise PolicyError(f"{cause}, which wrap_accelerator cannot honour. {way_out}")
