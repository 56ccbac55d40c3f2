"""What `backend="auto"` stands for on several ranks: DDP, for which most scripts are written, if the model fits."""

import os
import socket
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.backends.single import Single
from precisionwrap.describe.footprint import Footprint, amount
from precisionwrap.packed.choice import choose_packed
from precisionwrap.plan.plan import make_plan
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.ranks import devices
from precisionwrap.ranks.group import Group

_LARGEST_SHARE = 1 / 3  # of a rank's memory, for the training state. Activations need the rest.


@dataclass(frozen=True)
class Chosen(BackendConfig):
    """A config that was `auto`."""

    reason: str = field(default="", compare=False)


def choose_backend(
    config: BackendConfig, model: nn.Module, policy: Policy, world: Group, mesh: DeviceMesh | None = None
) -> BackendConfig:
    """The config, with `auto` decided in the same way on every rank. Collective."""
    if world.size == 1:
        return config
    with world.together():
        reason = _why_sharding_is_asked(config, model, policy, mesh) if config.name == "auto" else None
        needed = _state_bytes(config, model, policy) if config.name == "auto" and reason is None else 0
    place = socket.gethostname(), devices.identity(world.device)
    everyone = world.gather((reason, needed, place, _memory(world.device)))
    if config.name != "auto":
        return config

    reasons, needs, places, memories = zip(*everyone, strict=True)
    name, reason = "fsdp2", next(filter(None, reasons), None)
    if reason is None:
        memory = min(size / places.count(where) for where, size in zip(places, memories, strict=True))
        fits = max(needs) <= memory * _LARGEST_SHARE
        name = "ddp" if fits else "fsdp2"
        reason = (
            f"a whole copy of the training state, {amount(max(needs))}, takes {'at most' if fits else 'over'} a "
            f"third of a rank's {amount(memory)}"
        )
    return Chosen(name, config.shard, config.units, config.unused_params, config.context, reason)


def _why_sharding_is_asked(
    config: BackendConfig, model: nn.Module, policy: Policy, mesh: DeviceMesh | None
) -> str | None:
    causes = {
        "the model has weights on the meta device": any(param.is_meta for param in model.parameters()),
        "a mesh was given": mesh is not None,
        "backend.units is set": bool(config.units),
        "backend.shard is set": config.shard != BackendConfig().shard,
        "update_in_backward saves no memory on ddp": policy.update_in_backward,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _state_bytes(config: BackendConfig, model: nn.Module, policy: Policy) -> int:
    plan = make_plan(model, policy, config)
    choose_packed(plan, model, policy)
    footprint = Footprint(plan, policy, config, Single, ranks=1, shard_count=1)
    return sum(size.whole for size in footprint.state(micro_batches=1).values())


def _memory(device: torch.device) -> int:
    if device.type == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.get_device_module(device).get_device_properties(device).total_memory
