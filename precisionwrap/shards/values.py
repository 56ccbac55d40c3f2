"""How a weight is held, and how values from outside get into it."""

from collections.abc import Callable

import torch
from torch import Tensor

from precisionwrap.numerics import noise, rounding
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard, sample_positions

# Elements at a time, which bounds the temporaries. A CPU is fastest within its cache. An accelerator waits for
# each file to open and each operation to start, so it takes fewer, larger chunks.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 22


def full_precision(weight: Tensor, hidden: Tensor | None) -> Tensor:
    return weight if hidden is None else rounding.from_master24(weight, hidden)


def note_origin(shard: Shard) -> None:
    """Remember the weight at the sample's places. Those outside this rank's range hold nothing of use."""
    if shard.origin is not None:
        positions = sample_positions(shard.plan.numel) - shard.start
        if count := shard.stop - shard.start:
            here = positions.clamp(0, count - 1).to(shard.local.device)
            hidden = None if shard.hidden is None else shard.hidden[here]
            shard.origin.copy_(full_precision(shard.local[here], hidden))


def store(shard: Shard, values: Tensor, policy: Policy, reload: int = 0) -> None:
    """Write this rank's range of a weight, from flat values of any floating dtype.

    `reload` counts the model's loads since it was wrapped. Each count draws other dither.
    """
    store_from(shard, lambda start, stop: values[start - shard.start : stop - shard.start], policy, reload)


def store_from(shard: Shard, read: Callable[[int, int], Tensor], policy: Policy, reload: int = 0) -> None:
    """`read` gives a range of the flattened whole."""
    local = shard.local
    chunk = _CPU_CHUNK if local.is_cpu else _ACCELERATOR_CHUNK
    for start, stop in noise.chunks(shard.start, shard.stop, chunk):
        here = slice(start - shard.start, stop - shard.start)
        values = read(start, stop).to(local.device)
        if values.dtype == shard.plan.dither_dtype:
            key = torch.tensor(
                noise.key(policy.seed, noise.dither_step(reload), shard.name, start), dtype=torch.int32
            )
            values = rounding.dither(values, noise.draw(key.to(local.device), len(values))[0])
        if shard.hidden is not None:
            values, shard.hidden[here] = rounding.split_master24(values)
        local[here] = values
