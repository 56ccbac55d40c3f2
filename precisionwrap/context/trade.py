"""Moving the parts of a tensor between the ranks of a context group. One all-to-all serves every purpose."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from precisionwrap.ranks.group import Group


class Parts(NamedTuple):
    """A range of one dimension for each rank, in order. Together they cover it, and they may overlap."""

    dim: int
    ranges: Sequence[range]

    def of(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor.narrow(self.dim, self.ranges[rank].start, len(self.ranges[rank]))

    @property
    def length(self) -> int:
        return self.ranges[-1].stop

    @property
    def overlap(self) -> bool:
        return sum(map(len, self.ranges)) > self.length


class Traders:
    """The ranks that share a sequence. Each method but `divide` and `cut` is collective, and so is its backward."""

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size = group, group.rank, group.size

    def divide(self, length: int, dim: int) -> Parts:
        """As `torch.tensor_split` divides: where the ranks do not divide the length, the first get one more."""
        each, rest = divmod(length, self.size)
        ends = [rank * each + min(rank, rest) for rank in range(self.size + 1)]
        return Parts(dim, [range(start, stop) for start, stop in itertools.pairwise(ends)])

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        """This rank's slice. It is a copy, since a view that autograd saved would keep all of `whole` alive."""
        if self.size == 1:
            return whole
        mine = self.divide(whole.shape[dim], dim).of(whole, self.rank)
        return mine.clone(memory_format=torch.contiguous_format)

    def join(self, mine: Tensor, dim: int, length: int) -> Tensor:
        """The reverse of `cut`, on every rank."""
        to_everyone = Parts(dim, [range(mine.shape[dim])] * self.size)
        return self.trade(mine, to_everyone, self.divide(length, dim))

    def mean(self, tensor: Tensor) -> Tensor:
        """Over the ranks, each of which adds up one part."""
        flat = tensor.flatten() / self.size
        parts = self.divide(len(flat), 0)
        from_everyone = Parts(0, [range(len(parts.ranges[self.rank]))] * self.size)
        return self.join(self.trade(flat, parts, from_everyone), 0, len(flat)).view_as(tensor)

    def trade(self, tensor: Tensor, sent: Parts, received: Parts) -> Tensor:
        """Send each rank its part of `tensor`, and lay what each rank sends into its place in `received`."""
        return tensor if self.size == 1 else _Trade.apply(tensor, sent, received, self.group)


class _Trade(torch.autograd.Function):
    """Where places overlap, what arrives is added up. That makes its backward the same trade, the other way round."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sent: Parts, received: Parts, group: Group) -> Tensor:
        ctx.way_back = received, sent, group
        outgoing = [sent.of(tensor, rank) for rank in range(group.size)]
        own_shape = outgoing[group.rank].shape
        shapes = [_resized(own_shape, received.dim, len(place)) for place in received.ranges]
        incoming = _all_to_all(outgoing, shapes, group)
        if not received.overlap:
            return torch.cat(incoming, received.dim)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        total = tensor.new_zeros(_resized(own_shape, received.dim, received.length), dtype=wide)
        for rank, part in enumerate(incoming):
            received.of(total, rank).add_(part)
        return total.to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Trade.apply(grad, *ctx.way_back), None, None, None


def _all_to_all(outgoing: list[Tensor], shapes: list[list[int]], group: Group) -> list[Tensor]:
    """One tensor to each rank, and one of the given shape from each. gloo can do that only between flat buffers."""
    sizes_out, sizes_in = [part.numel() for part in outgoing], [math.prod(shape) for shape in shapes]
    flat_out, flat_in = outgoing[0].new_empty(sum(sizes_out)), outgoing[0].new_empty(sum(sizes_in))
    for place, part in zip(flat_out.split(sizes_out), outgoing, strict=True):
        place.view(part.shape).copy_(part)
    wire = torch.uint8 if flat_out.dtype == torch.bool else flat_out.dtype
    dist.all_to_all_single(flat_in.view(wire), flat_out.view(wire), sizes_in, sizes_out, group.group)
    return [place.view(shape) for place, shape in zip(flat_in.split(sizes_in), shapes, strict=True)]


def _resized(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]
