"""A fingerprint of the trainable weights that does not depend on how they are sharded.

It is a sum of integers, modulo 2**64: each element's bits times a random odd key of its tensor's name and its
index in the whole tensor. Such a sum is exact in any order, and changing any one element changes it.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from precisionwrap.tools import Shard, shards_of

# An element's key is its chunk's key times the key of its place in the chunk. This also bounds the temporaries.
CHUNK = 2**21
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class _Piece:
    """The part of one chunk that this rank holds."""

    shard: Shard
    is_hidden: bool  # master24's low bits, not the weight itself
    start: int
    stop: int

    @property
    def key(self) -> int:
        name = f"{self.shard.name}:{self.is_hidden}:{self.start // CHUNK}"
        return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little", signed=True) | 1

    def bits(self) -> Tensor:
        values = self.shard.hidden if self.is_hidden else self.shard.local
        assert values is not None
        here = slice(self.start - self.shard.start, self.stop - self.shard.start)
        return values[here].view(_INTEGERS[values.itemsize])


class Fingerprint:
    """Computes this rank's part of the fingerprint of a wrapped model's weights, as they are at each call."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._pieces = list(_pieces(shards_of(model)))
        self._piece_keys = torch.tensor([p.key for p in self._pieces], dtype=torch.int64, device=device)
        places = min(CHUNK, max((piece.stop for piece in self._pieces), default=0))
        # numpy promises that RandomState gives the same numbers in every release.
        keys = np.random.RandomState(0).randint(-(2**63), 2**63, places, dtype=np.int64) | 1
        self._place_keys = torch.from_numpy(keys).to(device)

    def part(self) -> Tensor:
        """This rank's part of the sum: one int64, left on the device."""
        sums, scratch = torch.empty_like(self._piece_keys), torch.empty_like(self._place_keys)
        for index, piece in enumerate(self._pieces):
            places = slice(piece.start % CHUNK, piece.start % CHUNK + piece.stop - piece.start)
            terms = scratch[places].copy_(piece.bits()).mul_(self._place_keys[places])
            torch.sum(terms, 0, out=sums[index])
        return (sums * self._piece_keys).sum(0, keepdim=True)


def combine(parts: Iterable[int]) -> str:
    """The fingerprint, from all ranks' parts."""
    return f"{sum(parts) % 2**64:016x}"


def _pieces(shards: list[Shard]) -> Iterator[_Piece]:
    for shard in shards:
        if not (shard.plan.trainable and shard.owner):
            continue
        start = shard.start
        while start < shard.stop:
            stop = min(shard.stop, (start // CHUNK + 1) * CHUNK)
            yield _Piece(shard, False, start, stop)
            if shard.hidden is not None:
                yield _Piece(shard, True, start, stop)
            start = stop
