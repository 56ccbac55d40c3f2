"""The ranks that train one model, and the few things that they do together outside a step."""

import os
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from precisionwrap.base import devices, ending, torch_private, versions
from precisionwrap.errors import PolicyError

T = TypeVar("T")
_MODEL_PARALLEL = re.compile(
    r"(tp|pp|ep|mp|tensor|pipe|pipeline|expert|model)([_ -]?parallel)?", re.IGNORECASE
)


@dataclass(frozen=True)
class World:
    """With one rank, every collective here is the identity and needs no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_rank_0(self, value: T) -> T:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's 1-D tensor as the rows of one, on every rank."""
        if self.size == 1:
            return tensor[None]
        rows = tensor.new_empty(self.size * len(tensor))
        versions.all_gather(rows, tensor, self.group)
        return rows.view(self.size, -1)

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> None:
        """Overwrite a contiguous tensor with `source`'s. It travels as bytes, so any dtype will do."""
        if self.size > 1 and tensor.numel():
            dist.broadcast(tensor.detach().view(-1).view(torch.uint8), group=self.group, group_src=source)

    def broadcast_all(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite several contiguous tensors with `source`'s, in one collective."""
        if self.rank == source:
            self.broadcast(pack(tensors, self.device), source)
            return
        incoming = torch.empty(
            sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device=self.device
        )
        self.broadcast(incoming, source)
        unpack(incoming, tensors)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise any rank's error on all, so that none is left waiting. Put no collective inside."""
        try:
            yield
        except Exception as error:
            self.gather(_portable(error))
            raise
        for rank, failure in enumerate(self.gather(_portable(None))):
            if failure is not None:
                failure.add_note(f"Raised on rank {rank}.")
                raise failure


def pack(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The bytes of contiguous tensors, one after another."""
    return torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *_as_bytes(tensors)])


def unpack(packed: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    targets = _as_bytes(tensors)
    for target, values in zip(targets, packed.split([len(t) for t in targets]), strict=True):
        target.copy_(values)


def _as_bytes(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]


def _portable(error: Exception | None) -> Exception | None:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def connect(mesh: DeviceMesh | None = None, timeout: timedelta | None = None) -> World:
    """Use the existing process group, or start the one that a launcher's variables describe.

    In a group started here, `timeout` is how long a rank waits for the others. Without it, torch gives
    NCCL 10 minutes and gloo 30.
    """
    if mesh is not None:
        _require_data_parallel(mesh)
    kind = _kind_of_device(mesh)
    if not dist.is_initialized():
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return World(devices.claim(kind, None))
        _start_group(kind, timeout=timeout, **_store_for_this_attempt(timeout))
    ending.prepare_exit()
    group = dist.group.WORLD if mesh is None else _group_of(mesh)
    return World(devices.claim(kind, group), dist.get_rank(group), dist.get_world_size(group), group)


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


def ensure_group(world: World) -> None:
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
    ending.destroy_group_at_exit()


def _kind_of_device(mesh: DeviceMesh | None) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or (mesh is not None and mesh.device_type != accelerator.type):
        return "cpu"
    return accelerator.type


def _group_of(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    if mesh.ndim == 1:
        return mesh.get_group()
    return dist.group.WORLD if mesh.size() == dist.get_world_size() else torch_private.flat_group(mesh)
