"""Taking over a model, and the optimizers that a framework has built on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group


def require_version(package: str, supported: str, owner: type, methods: Iterable[str]) -> None:
    """An integration overrides private methods, and one that is no longer called would fail silently."""
    lacking = [name for name in methods if not hasattr(owner, name)]
    if lacking or not SpecifierSet(supported).contains(version(package), prereleases=True):
        detail = f", whose {owner.__name__} has no {lacking[0]}" if lacking else ""
        raise PolicyError(
            f"precisionwrap does not support {package} {version(package)}{detail}. "
            f'Run `pip install "{package}{supported}"`, or update precisionwrap.'
        )


def require_same_ranks(world: Group, device: torch.device, size: int, way_out: str) -> None:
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
