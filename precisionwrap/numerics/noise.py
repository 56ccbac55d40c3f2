"""Counter-based noise: a hash of the seed, the step, the tensor's name and the element's index.

No generator is involved, so replicas, backends and resumed runs all draw the same bits.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

BLOCK = 1 << 30  # indices are int32, so each block of a huge tensor has a key of its own


def load_step(updates: int, loads: int) -> int:
    """The step that keys the noise of a model's `loads`th load since its update number `updates`.

    Updates count from 1, wrapping is 0, and -1 is for converting loaded moments.
    """
    return 0 if updates == loads == 0 else -1 - loads - (updates << 32)


def chunks(start: int, stop: int, limit: int) -> Iterator[tuple[int, int]]:
    """Cut a range at the multiples of `limit`, a power of two, so that no piece straddles a block."""
    while start < stop:
        end = min(stop, (start // limit + 1) * limit)
        yield start, end
        start = end


def key(seed: int, step: int, name: str, start: int) -> tuple[int, ...]:
    """Three int32 values that decide the noise from element `start` of a tensor on."""
    block, offset = divmod(start, BLOCK)
    digest = hashlib.blake2b(f"{seed}:{step}:{block}:{name}".encode(), digest_size=8).digest()
    return (offset, *struct.unpack("<ii", digest))


def draw(key: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Three independent int32 tensors, uniform over 16 bits."""
    return at(key, torch.arange(count, dtype=torch.int32, device=key.device))


def at(key: Tensor | Sequence[int], index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The noise of the elements that lie `index` past the key's start."""
    first = _mix((index + key[0]) ^ key[1])
    second = _mix(first + key[2])
    return second & 0xFFFF, (second >> 16) & 0xFFFF, (first >> 16) & 0xFFFF


def _mix(x: Tensor) -> Tensor:
    # The multipliers of Chris Wellons's lowbias32. The masks make int32's shifts logical.
    x = x * 0x7FEB352D
    x = x ^ ((x >> 15) & 0x1FFFF)
    x = x * (0x846CA68B - (1 << 32))
    return x ^ ((x >> 16) & 0xFFFF)
