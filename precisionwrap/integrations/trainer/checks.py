"""The settings of a Trainer that a policy cannot honour, or must agree with."""

import math
from typing import Any

from precisionwrap.errors import PolicyError
from precisionwrap.policy import Policy

_DEFAULT_MAX_NORM = 1.0  # Trainer's


def refuse_other_owners(trainer: Any) -> None:
    """Anything else that would decide where the weights live, or in which dtype."""
    args = trainer.args
    parallelism = trainer.accelerator.parallelism_config
    conflicts = {
        "fsdp is set": (args.fsdp or trainer.is_fsdp_enabled, 'Remove it, and pass backend="fsdp2".'),
        "deepspeed is set": (
            args.deepspeed or trainer.is_deepspeed_enabled,
            'Remove it, and pass backend="fsdp2".',
        ),
        "parallelism_config is set": (
            parallelism is not None and parallelism.total_size > 1,
            "Remove it. For hybrid sharding, pass a (replicate, shard) mesh.",
        ),
        "One process drives several devices": (
            args.n_gpu > 1 or trainer.is_model_parallel,
            "Start one process for each with torchrun, and load the model without a device_map.",
        ),
        "Evaluation is set to cast the model": (
            args.bf16_full_eval or args.fp16_full_eval,
            "Remove bf16_full_eval or fp16_full_eval: evaluation runs under the policy too.",
        ),
        "accelerate's mixed_precision is fp8": (
            trainer.accelerator.mixed_precision == "fp8",
            "Turn it off, and use the fp8 policy.",
        ),
        "save_on_each_node is set": (
            args.save_on_each_node,
            "Remove it, and save to a folder that all nodes see.",
        ),
    }
    for cause, (found, way_out) in conflicts.items():
        if found:
            raise PolicyError(f"{cause}, which wrap_trainer cannot honour. {way_out}")


def refuse_unsplittable(trainer: Any, context: int) -> None:
    if context > 1 and getattr(trainer.args, "train_sampling_strategy", None) == "batch_rebalance":
        raise PolicyError(
            f"batch_rebalance gives every rank another batch, but with backend.context={context} the ranks of a "
            'group need the same. Set train_sampling_strategy to "random" or "group_by_length".'
        )


def has_own_loss(trainer: Any) -> bool:
    """Whether code other than transformers' and trl's gets the model's outputs in training."""
    for name in ("training_step", "compute_loss", "_compute_loss"):
        if name in vars(trainer):
            return True
        for cls in type(trainer).__mro__:
            if name in vars(cls) and not cls.__module__.startswith(("transformers.", "trl.")):
                return True
    return False


def agreed_max_norm(policy: Policy, max_grad_norm: float | None) -> float:
    """Trainer's setting holds under `auto`. The policy's own holds if Trainer's is the default, or agrees."""
    theirs = max_grad_norm if max_grad_norm and max_grad_norm > 0 else math.inf
    if policy.clip.max_norm == "auto":
        return theirs
    if theirs in (_DEFAULT_MAX_NORM, policy.clip.limit):
        return policy.clip.limit
    if policy.update_in_backward:
        raise PolicyError(
            f"max_grad_norm is {max_grad_norm}, but update_in_backward changes weights before that norm is known. "
            "Set max_grad_norm=0, and clip.max_growth in the policy to bound each tensor instead, as bf16_lean does."
        )
    raise PolicyError(
        f"max_grad_norm is {max_grad_norm}, but the policy's clip.max_norm is {policy.clip.max_norm}. "
        "Set only one of them: with `max_norm: auto`, Trainer's holds."
    )
