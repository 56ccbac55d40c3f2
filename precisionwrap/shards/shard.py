"""A shard: all that the rest of the package knows about where a parameter lives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from precisionwrap.internals.torch_private import DATA
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.ranks.group import Group

SAMPLE_SIZE = 256  # Checkpoints hold samples, so this is part of their format.


@dataclass(eq=False)
class Shard:
    """This rank's part of one parameter: the elements `start:stop` of the flattened whole.

    Backends move storage and gradients between steps, so `local` and `grad` look afresh each time.
    """

    plan: TensorPlan
    param: nn.Parameter  # what an optimizer holds
    start: int
    owner: bool  # of the ranks that hold this range, the one whose copy is counted and saved
    # From the parameter, or a tensor made like it, to a plain local one.
    unwrap: Callable[[Tensor], Tensor] = lambda tensor: tensor
    hidden: Tensor | None = field(init=False)  # master24's low bits
    dithered_in: torch.dtype | None = None  # the dtype in whose cells its starting values were spread out
    offered: tuple[Tensor, Tensor | None] | None = None  # see `values.offer_hidden_bits`

    def __post_init__(self) -> None:
        self.hidden = torch.zeros_like(self.local, dtype=torch.int8) if self.plan.hidden_bits else None

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def shape(self) -> torch.Size:
        return self.plan.shape

    @property
    def stop(self) -> int:
        return self.start + self.unwrap(self.param).numel()

    @property
    def local(self) -> Tensor:
        return self.flat(self.param)

    @property
    def may_have_gradient(self) -> bool:
        """On any rank. An empty piece cannot tell."""
        return self.param.grad is not None or not self.param.numel()

    @property
    def grad(self) -> Tensor | None:
        grad = self.shaped_grad
        return None if grad is None else grad.data.view(-1).data

    @property
    def shaped_grad(self) -> Tensor | None:
        """The local gradient, contiguous but not flattened, which saves making a view."""
        grad = self.param.grad
        if grad is None:
            return None
        if not grad.is_contiguous():  # only a gradient that was assigned by hand
            grad = self.param.grad = grad.contiguous()
        return self.unwrap(grad)

    def flat(self, tensor: Tensor) -> Tensor:
        """The local elements of a tensor that is laid out like the parameter, sharing its memory."""
        # `.data` forgets that this is a view. torch.compile would guard on the base's shape.
        return DATA.__get__(DATA.__get__(self.unwrap(tensor)).view(-1))

    def gather(self, piece: Tensor, world: Group) -> Tensor:
        """The whole tensor, on every rank, from each rank's `piece`. Collective."""
        return self.gather_range(piece, world, 0, self.plan.numel).view(self.shape)

    def gather_range(self, piece: Tensor, world: Group, start: int, stop: int) -> Tensor:
        """Like `gather`, for the elements `start:stop` of the flattened whole."""
        values = piece.new_zeros(stop - start)
        begin, end = max(start, self.start), min(stop, self.stop)
        if self.owner and begin < end:
            values[begin - start : end - start] = piece[begin - self.start : end - self.start]
        if world.size > 1 and len(values):
            # Each byte has one owner, so a sum of bytes is exact in any dtype, and needs no table of ranges.
            dist.all_reduce(values.view(torch.uint8), group=world.group)
        return values


def sample_positions(numel: int) -> Tensor:
    """Up to `SAMPLE_SIZE` places in a flattened tensor. The stride is odd, so that they do not follow one column."""
    return torch.arange(0, numel, max(1, numel // SAMPLE_SIZE) | 1, device="cpu")[:SAMPLE_SIZE]
