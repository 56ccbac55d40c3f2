"""How a weight is held, and how values from outside get into it."""

from collections.abc import Callable

import torch
from torch import Tensor

from precisionwrap.numerics import noise, rounding
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard

_SPAN = 1 << 18  # elements at a time, which bounds the temporaries


def full_precision(weight: Tensor, hidden: Tensor | None) -> Tensor:
    return weight if hidden is None else rounding.from_master24(weight, hidden)


def sample_positions(numel: int) -> Tensor:
    """Up to 256 places in a flattened tensor. The stride is odd, so that they do not follow one column."""
    return torch.arange(0, numel, max(1, numel // 256) | 1)[:256]


def note_origin(shard: Shard) -> None:
    """Remember the weight at the sample's places. Those outside this rank's range hold nothing of use."""
    if shard.plan.trainable:
        positions = sample_positions(shard.plan.numel) - shard.start
        shard.origin = torch.zeros(len(positions), dtype=torch.float32)
        if count := shard.stop - shard.start:
            here = positions.clamp(0, count - 1).to(shard.local.device)
            hidden = None if shard.hidden is None else shard.hidden[here]
            shard.origin.copy_(full_precision(shard.local[here], hidden))


def store(shard: Shard, values: Tensor, policy: Policy) -> None:
    """Write this rank's range of a weight, from flat values of any floating dtype."""
    store_from(shard, lambda start, stop: values[start - shard.start : stop - shard.start], policy)


def store_from(shard: Shard, read: Callable[[int, int], Tensor], policy: Policy) -> None:
    """`read` gives a range of the flattened whole."""
    local = shard.local
    for start, stop in noise.spans(shard.start, shard.stop, _SPAN):
        here = slice(start - shard.start, stop - shard.start)
        values = read(start, stop).to(local.device)
        if values.dtype == shard.plan.dither_dtype:
            key = torch.tensor(
                noise.key(policy.seed, noise.DITHER_STEP, shard.name, start), dtype=torch.int32
            )
            values = rounding.dither(values, noise.draw(key.to(local.device), len(values))[0])
        if shard.hidden is not None:
            values, shard.hidden[here] = rounding.split_master24(values)
        local[here] = values
