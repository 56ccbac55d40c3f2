"""What every integration requires of its framework, and of the policy."""

from collections.abc import Iterable
from importlib.metadata import version

import torch
from packaging.specifiers import SpecifierSet

from precisionwrap.errors import PolicyError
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
