"""Joining the job's process group, or starting it, and taking this rank's device."""

import os
import re
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.ranks import devices, shutdown
from precisionwrap.ranks.group import Group

_MODEL_PARALLEL = re.compile(
    r"(tp|pp|ep|mp|tensor|pipe|pipeline|expert|model)([_ -]?parallel)?", re.IGNORECASE
)


def connect(mesh: DeviceMesh | None = None, timeout: timedelta | None = None) -> Group:
    """Use the existing process group, or start the one that a launcher's variables describe.

    In a group started here, `timeout` is how long a rank waits for the others. Without it, torch gives
    NCCL 10 minutes and gloo 30.
    """
    if mesh is not None:
        _require_data_parallel(mesh)
    kind = _kind_of_device(mesh)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return Group(devices.claim(kind, None))
        _start_group(kind, timeout=timeout, **_store_for_this_attempt(timeout))
    shutdown.prepare_exit()
    group = dist.group.WORLD if mesh is None else _group_of(mesh)
    return Group(devices.claim(kind, group), dist.get_rank(group), dist.get_world_size(group), group)


def _require_data_parallel(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        raise PolicyError(f"mesh is {mesh!r}. Pass a 1-D or a (replicate, shard) DeviceMesh.")
    for name, size in zip(mesh.mesh_dim_names or (), mesh.shape, strict=False):
        if size > 1 and _MODEL_PARALLEL.fullmatch(name):
            raise PolicyError(
                f'The mesh has a dimension named "{name}", but every dimension is used for data parallelism, '
                "and tensor, pipeline and expert parallelism are not supported. Pass the data-parallel "
                'part of the mesh, or name its dimensions ("replicate", "shard").'
            )


def ensure_group(world: Group) -> None:
    """Give a lone process the group of one that torch's wrappers need."""
    if not dist.is_initialized():
        _start_group(world.device.type, store=dist.HashStore(), rank=0, world_size=1)


def _store_for_this_attempt(timeout: timedelta | None) -> dict[str, Any]:
    """torchrun keeps its store across restarts, and an early rank would read a dead peer's address from it."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # Each node counts its own restarts, so on several the count is no common name. See docs/multi-node.md.
    if attempt == "0" or os.environ.get("GROUP_WORLD_SIZE") != "1":
        return {}
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout or dist.default_pg_timeout))
    return {"store": dist.PrefixStore(f"attempt-{attempt}", store), "rank": rank, "world_size": size}


def _start_group(kind: str, **rendezvous: Any) -> None:
    dist.init_process_group(dist.get_default_backend_for_device(kind), **rendezvous)
    shutdown.destroy_group_at_exit()


def _kind_of_device(mesh: DeviceMesh | None) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (mesh is not None and mesh.device_type != accelerator.type):
        return "cpu"
    return accelerator.type


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else torch_private.flat_group(mesh)
