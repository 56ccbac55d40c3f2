"""What a Lightning run cannot do under a policy, refused before it costs any work."""

from typing import Any

import torch
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging, WeightAveraging

from precisionwrap.backends import backend_class
from precisionwrap.base.world import World
from precisionwrap.errors import PolicyError, warn
from precisionwrap.integrations import handover
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.policy.fields import dtype_name


def check_policy(policy: Policy) -> None:
    handover.refuse_reproducible(policy, "PolicyStrategy")
    if policy.update_in_backward:
        raise PolicyError(
            "PolicyStrategy cannot honour update_in_backward: Lightning's hooks expect gradients between backward "
            "and the step. Use bf16_8bit, which holds them, or wrap_trainer or a loop of your own."
        )


def check_callbacks(trainer: Any, policy: Policy, backend: BackendConfig) -> None:
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if isinstance(callback, BaseFinetuning):
            raise PolicyError(
                f"{name} unfreezes weights during training, but how a weight is stored and reduced is fixed at "
                "the start. Train each stage with a module and a Trainer of its own."
            )
        if not isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            continue
        if backend_class(backend.name).is_sharded:
            raise PolicyError(
                f'{name} needs whole weights, but {backend.name} holds shards. Pass backend="ddp".'
            )
        if policy.param_dtype != torch.float32:
            warn(
                f"{name} may hold its average in {dtype_name(policy.param_dtype)}, where small steps are lost. "
                "Use fp32_master with it."
            )


def require_equal_batches(counts: object, stage: str, world: World, backend: BackendConfig) -> None:
    """A rank that had finished would leave the others waiting for its shards."""
    first, *others = world.gather(counts)
    for rank, theirs in enumerate(others, start=1):
        if theirs != first:
            raise PolicyError(
                f"Rank 0 has {first} {stage} batches and rank {rank} has {theirs}, but on {backend.name} every "
                f'rank takes part in each. Pad the data to a multiple of {world.size} rows, or pass backend="ddp".'
            )
