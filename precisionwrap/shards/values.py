"""How values from outside get into a weight, and out again, with no bias from the change of format.

Rounding to nearest is biased for a weight that started on the grid of a 16-bit dtype, as a pretrained one does: it
sends every small move back to where it began. There are two cures, and every change of format takes one.

- *Dither* spreads the starting values evenly over their cells, the ranges that round to them. From then on, rounding
  to the nearest value of that dtype moves just the right share of the weights. Forward relies on this.
- Any other narrowing is stochastic.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from precisionwrap.numerics import noise, rounding
from precisionwrap.ranks.group import Group
from precisionwrap.shards.shard import Shard

# Elements at a time, which bounds the temporaries. A CPU is fastest within its cache. An accelerator waits for
# each file to open and each operation to start, so it takes fewer, larger chunks.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 1 << 18, 1 << 22
_GRIDS = (torch.bfloat16, torch.float16)

Read = Callable[[int, int], Tensor]  # gives a range of a flattened whole tensor


class Draw(NamedTuple):
    """Which noise a change of format uses. Each load of a model has a `step` of its own."""

    seed: int
    step: int

    def noise(self, name: str, start: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        index = torch.arange(len(like), dtype=torch.int32, device=like.device)
        return noise.at(noise.key(self.seed, self.step, name, start), index)


def full_precision(weight: Tensor, hidden: Tensor | None) -> Tensor:
    return weight if hidden is None else rounding.from_master24(weight, hidden)


def narrow(
    values: Tensor, dtype: torch.dtype, dithered_in: torch.dtype | None, draw: Draw, name: str, start: int
) -> Tensor:
    """A range of a trainable weight in another dtype, from element `start` on."""
    if dtype not in _GRIDS or dtype in (values.dtype, dithered_in):
        return values.to(dtype)
    return rounding.narrow(values, dtype, draw.noise(name, start, values)[1])


def store(shard: Shard, read: Read, draw: Draw, dithered_in: torch.dtype | None = None) -> None:
    """Write this rank's range of a weight. `dithered_in` is what is known of the values. Follow it with `dither`."""
    plan, local = shard.plan, shard.local
    for start, stop, here in _chunks(shard):
        values = read(start, stop).to(local.device)
        if shard.hidden is not None:
            values, shard.hidden[here] = rounding.split_master24(
                values, draw.noise(plan.name, start, values)[1]
            )
        elif plan.narrows_stochastically:
            values = narrow(values, plan.storage, dithered_in, draw, plan.name, start)
        local[here] = values
    shard.dithered_in = dithered_in if plan.storage == torch.float32 or plan.hidden_bits else None


@dataclass(frozen=True)
class Survey:
    """What dither must know of a whole tensor, or of a part of one."""

    grids: tuple[torch.dtype, ...] = _GRIDS  # those on which all the values lie
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, parts: Iterable[Tensor]) -> "Survey":
        found = cls()
        for part in parts:
            grids = tuple(grid for grid in found.grids if _lies_on(part, grid))
            if not grids:
                return cls(grids)
            found = found.joined(cls(grids, *map(float, part.aminmax())))
        return found

    def joined(self, other: "Survey") -> "Survey":
        grids = tuple(grid for grid in self.grids if grid in other.grids)
        return Survey(grids, min(self.least, other.least), max(self.most, other.most))


def dither_together(shards: Sequence[Shard], draw: Draw, world: Group) -> None:
    """Dither weights of which each rank has seen only its own range. Collective."""
    if shards := [shard for shard in shards if shard.plan.seen_in is not None]:
        everyones = world.gather([Survey.of(_held_values(shard)) for shard in shards])
        for shard, (whole, *others) in zip(shards, zip(*everyones, strict=True), strict=True):
            for other in others:
                whole = whole.joined(other)
            _dither(shard, whole, draw)


def store_part(shard: Shard, part: Tensor, draw: Draw, dithered_in: torch.dtype | None = None) -> None:
    """`store`, from the flat values of just this rank's range."""
    store(shard, lambda start, stop: part[start - shard.start : stop - shard.start], draw, dithered_in)
    _take_offered_bits(shard)


def store_whole(shard: Shard, tensor: Tensor, draw: Draw) -> None:
    """Write and dither a weight that this rank has been given whole. It needs no other rank."""
    flat = tensor.reshape(-1)
    part = flat[shard.start : shard.stop]
    if keeps_hidden_bits(shard, part):
        return
    store_part(shard, part, draw)
    if shard.plan.seen_in is not None and len(flat):
        _dither(shard, Survey.of(flat.split(_CPU_CHUNK if flat.is_cpu else _ACCELERATOR_CHUNK)), draw)
    _take_offered_bits(shard)


def keeps_hidden_bits(shard: Shard, part: Tensor) -> bool:
    """Whether these are the very values that a `master24` weight shows, so that loading them changes nothing."""
    if shard.hidden is None or part.dtype != torch.bfloat16:
        return False
    return len(part) > 0 and torch.equal(shard.local, part.to(shard.local.device))


def offer_hidden_bits(shard: Shard, bits: Tensor, check: Tensor | None) -> None:
    """Hidden bits from an optimizer's state, which may be loaded before the weights that they belong to.

    `check` has the low byte of each of those weights. The offer stands until the next step.
    """
    shard.offered = bits.cpu(), None if check is None else check.cpu()
    _take_offered_bits(shard)


def low_bytes(shard: Shard) -> Tensor:
    return shard.local.view(torch.int16).to(torch.int8)


def _take_offered_bits(shard: Shard) -> None:
    if shard.offered is not None and shard.hidden is not None:
        bits, check = shard.offered
        if check is None or torch.equal(low_bytes(shard).cpu(), check):
            shard.hidden.copy_(bits)


def _dither(shard: Shard, whole: Survey, draw: Draw) -> None:
    """A constant tensor stays exact: it was set on purpose, as LoRA's zeros are, and not rounded."""
    seen_in = shard.plan.seen_in
    if seen_in is None or not whole.grids or not whole.least < whole.most:
        return
    # If the values' own grid is not forward's, one of the two is fp16. Its cells are the finer, and lose nothing.
    cell = shard.dithered_in = seen_in if seen_in in whole.grids else torch.float16
    local = shard.local
    for start, _, here in _chunks(shard):
        values = full_precision(local[here], None if shard.hidden is None else shard.hidden[here])
        dither_noise, split_noise, _ = draw.noise(shard.name, start, values)
        values = rounding.dither(values, cell, seen_in, dither_noise)
        if shard.hidden is None:
            local[here] = values
        else:
            shard.hidden[here] = rounding.split_master24(values, split_noise)[1]


def _lies_on(values: Tensor, grid: torch.dtype) -> bool:
    return values.dtype == grid or torch.equal(values.to(grid).to(values.dtype), values)


def _held_values(shard: Shard) -> Iterator[Tensor]:
    local = shard.local
    for _, _, here in _chunks(shard):
        yield full_precision(local[here], None if shard.hidden is None else shard.hidden[here])


def _chunks(shard: Shard) -> Iterator[tuple[int, int, slice]]:
    """Each one's range in the whole tensor, and its place in the shard."""
    size = _CPU_CHUNK if shard.param.is_cpu else _ACCELERATOR_CHUNK
    for start, stop in noise.chunks(shard.start, shard.stop, size):
        yield start, stop, slice(start - shard.start, stop - shard.start)
