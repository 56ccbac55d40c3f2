"""What a Lightning run cannot do under a policy, refused before it costs any work."""

from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from precisionwrap.backends.choice import backend_class
from precisionwrap.errors import PolicyError
from precisionwrap.integrations import requirements
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.ranks.group import Group


def check_policy(policy: Policy) -> None:
    requirements.refuse_reproducible(policy, "PolicyStrategy")
    if policy.update_in_backward:
        raise PolicyError(
            "PolicyStrategy cannot honour update_in_backward: Lightning's hooks expect gradients between backward "
            "and the step. Use bf16_8bit, which holds them, or wrap_trainer or a loop of your own."
        )


def check_backend(backend: BackendConfig) -> None:
    if backend.context > 1:
        raise PolicyError(
            "PolicyStrategy cannot honour backend.context: Lightning's samplers and metrics go by rank, and would "
            "count each sequence several times. Use wrap_trainer, wrap_accelerator or a loop of your own."
        )


def check_clipping(trainer: Any, policy: Policy) -> None:
    """Lightning's clipping holds where it is set, so a limit of the policy's own must agree with it."""
    theirs, ours = trainer.gradient_clip_val, policy.clip.max_norm
    by_norm = trainer.gradient_clip_algorithm in (None, "norm")
    if theirs is not None and ours not in (None, "auto") and not (by_norm and ours == theirs):
        raise PolicyError(
            f"gradient_clip_val is {theirs}, but the policy's clip.max_norm is {ours}. "
            "Set only one of them: with `max_norm: auto`, Lightning's holds."
        )


def check_callbacks(trainer: Any, backend: BackendConfig) -> None:
    for callback in trainer.callbacks:
        name = type(callback).__name__
        is_average = isinstance(callback, WeightAveraging | StochasticWeightAveraging)
        if is_average and backend_class(backend.name).is_sharded:
            raise PolicyError(
                f'{name} needs whole weights, but {backend.name} holds shards. Pass backend="ddp", or use '
                "precisionwrap.Ema, which is sharded as the weights are."
            )


def require_equal_batches(counts: object, stage: str, world: Group, backend: BackendConfig) -> None:
    """A rank that had finished would leave the others waiting for its shards."""
    first, *others = world.gather(counts)
    for rank, theirs in enumerate(others, start=1):
        if theirs != first:
            raise PolicyError(
                f"Rank 0 has {first} {stage} batches and rank {rank} has {theirs}, but on {backend.name} every "
                f'rank takes part in each. Pad the data to a multiple of {world.size} rows, or pass backend="ddp".'
            )
