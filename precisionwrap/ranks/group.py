"""A group of ranks, and the collectives on Python values and raw bytes that the package needs."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from precisionwrap.internals import versions

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """With one rank, every collective here is the identity and needs no process group."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, group: dist.ProcessGroup, device: torch.device) -> "Group":
        return cls(device, dist.get_rank(group), dist.get_world_size(group), group)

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
