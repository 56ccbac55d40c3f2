"""Taking over a model, and the optimizers that a framework has built on it."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.base import modules
from precisionwrap.base.world import World
from precisionwrap.errors import CheckpointError, PolicyError, warn
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.wrap import wrap_model
from precisionwrap.wrapped import WrappedModel, guard_original


def require_version(package: str, supported: str, owner: type, methods: Iterable[str]) -> None:
    """An integration overrides private methods, and one that is no longer called would fail silently."""
    lacking = [name for name in methods if not hasattr(owner, name)]
    if lacking or not SpecifierSet(supported).contains(version(package), prereleases=True):
        detail = f", whose {owner.__name__} has no {lacking[0]}" if lacking else ""
        raise PolicyError(
            f"precisionwrap does not support {package} {version(package)}{detail}. "
            f'Run `pip install "{package}{supported}"`, or update precisionwrap.'
        )


def require_same_ranks(world: World, device: torch.device, size: int, way_out: str) -> None:
    if world.size != size:
        raise PolicyError(
            f"The policy would train on {world.size} ranks, but the trainer splits its data over {size}. {way_out}"
        )
    if world.device.type != device.type:
        raise PolicyError(
            f"The trainer runs on {device.type}, but precisionwrap uses the {world.device.type} device that it "
            "finds. Let the trainer use that device, or hide it from the process."
        )


def refuse_reproducible(policy: Policy, integration: str) -> None:
    if policy.reproducible:
        raise PolicyError(
            f"{integration} cannot honour reproducible: the trainer's batches, dropout and loss depend on the "
            "number of ranks. Set reproducible: false, or use the recipes or a loop of your own."
        )


def with_max_norm(policy: Policy, max_norm: float | None) -> Policy:
    return dataclasses.replace(policy, clip=dataclasses.replace(policy.clip, max_norm=max_norm))


@torch.no_grad()
def restore_narrow_weights(model: nn.Module, policy: Policy, world: World) -> None:
    """Give back their 16-bit dtype to weights that were loaded from 16-bit files into fp32. No value changes.

    trl loads a model so. Each weight then stands at the centre of a 16-bit cell, which small updates do not
    leave, and it is dithered only if it is seen to arrive in 16 bits. Collective.
    """
    narrow = policy.compute_dtype
    stored_wider = policy.param_dtype == torch.float32 or policy.update == "master24"
    if not policy.dither or narrow == torch.float32 or not stored_wider:
        return
    weights = {
        name: p for name, p in model.named_parameters() if p.requires_grad and p.dtype == torch.float32
    }
    # Rank 0's values are the ones that are used, and the others may have none.
    mine = [name for name, p in weights.items() if world.rank == 0 and not p.is_meta and _fits(p, narrow)]
    fitting = [weights[name] for name in world.from_rank_0(mine) if name in weights]
    # In a model that really is fp32, only a few constant tensors fit.
    if 2 * sum(p.numel() for p in fitting) > sum(p.numel() for p in weights.values()):
        for param in fitting:
            param.data = param.data.to(narrow)


def _fits(weight: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(weight.to(dtype), weight) if weight.numel() else False


@contextmanager
def following_parameters(model: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Around wrapping: afterwards the optimizers hold the parameters that have taken the old ones' places.

    An optimizer is built first, so that the code that makes its groups sees true shapes and names.
    """
    optimizers = list(optimizers)
    for optimizer in optimizers:
        if any(state.get("step", 1) for state in optimizer.state.values() if state):
            raise PolicyError(
                f"The {type(optimizer).__name__} has already stepped, and its state cannot follow the weights "
                "into the policy's storage. Pass a new optimizer."
            )
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    _swap(groups, {id(param): name for name, param in _parameters(model).items()})
    for optimizer in optimizers:
        optimizer.state.clear()
    try:
        yield  # the groups hold names now, or they would keep every whole weight alive while it is sharded
    finally:
        _swap(groups, _parameters(model))
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.Adagrad):  # the one that makes its state when it is built
            for group in optimizer.param_groups:
                options = {name: group[name] for name in ("initial_accumulator_value", "fused")}
                if group["params"]:
                    optimizer.state.update(torch.optim.Adagrad(group["params"], **options).state)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    return {next(iter(slots)): param for param, slots in modules.held(model)}


def _swap(groups: list[dict[str, Any]], replacements: dict[Any, Any]) -> None:
    for group in groups:
        keys = [member if isinstance(member, str) else id(member) for member in group["params"]]
        group["params"] = [
            replacements.get(key, member) for key, member in zip(keys, group["params"], strict=True)
        ]


def wrap_in_place(model: nn.Module, policy: Policy, backend: BackendConfig, **options: Any) -> WrappedModel:
    """`wrap_model`, for a user who will go on holding only the original object."""
    wrapped = wrap_model(model, policy, backend, **options)
    if runtime_of(model).backend.is_sharded:
        guard_original(wrapped)
    return wrapped


def warn_of_flat_parameters(runtime: Runtime, builder: str) -> None:
    """For an optimizer that has to be built after wrapping, because an evaluation came first."""
    if not runtime.backend.keeps_shapes and runtime.backend.shard_count > 1:
        warn(
            f"{builder} runs after the model was sharded, and {runtime.backend.config.name} shows it flat pieces. "
            "A choice by `param.ndim`, as for weight decay, then selects nothing. Choose by name, or use fsdp2."
        )


def load_unwrapped_state(optimizer: WrappedOptimizer, state: dict[str, Any], runtime: Runtime) -> None:
    """Load the state that a run without a policy saved, which holds each moment whole."""
    if runtime.backend.is_sharded or runtime.policy.state_dtype == torch.int8:
        raise CheckpointError(
            "The checkpoint was saved without a policy, and its optimizer state cannot be cut into shards or "
            "8-bit moments. Resume once on ddp under fp32_master and save, since that checkpoint loads anywhere."
        )
    optimizer.load_state_dict(state)
