"""Sums over micro-batches that are held beside `.grad`, where adding into `.grad` would round too much."""

from collections.abc import Iterable

import torch
from torch import Tensor

from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy, is_pure_16_bit
from precisionwrap.shards.shard import Shard

# So many terms may add up in 16 bits. A sum of 512 would lose up to a quarter of its size.
SHORT_SUM = 16


def held_aside_in(tensor: TensorPlan, policy: Policy, is_long: bool = False) -> torch.dtype | None:
    """The dtype of the tensor's sum over micro-batches, if that needs memory beside `.grad`.

    A sum `is_long` if it has more than `SHORT_SUM` terms.
    """
    if policy.reproducible or tensor.kept:
        dtype = torch.float32
    elif policy.accumulate_dtype is not None:
        dtype = policy.accumulate_dtype
    else:
        dtype = torch.float32 if is_long and not is_pure_16_bit(policy) else tensor.storage
    # An all-reduce carries all of `.grad`, so a narrow one would round the earlier sum as well.
    rounded_on_the_way = policy.reduce_dtype not in (tensor.storage, torch.float32)
    return dtype if dtype != tensor.storage or rounded_on_the_way else None


class MicroBatchSum:
    """Moves the running sum aside before a backward, and adds the new gradient to it afterwards.

    `.grad` always shows the sum, rounded once, so stock optimizers and clipping need not know.
    """

    def __init__(self, shards: list[Shard], policy: Policy) -> None:
        self._always = _dtypes(shards, policy, is_long=False)
        self._when_long = _dtypes(shards, policy, is_long=True)
        self.sums: dict[Shard, Tensor] = {}
        self._backwards = 0  # in this step
        self._reductions = 0  # of sums that were local, each of which rounds them once

    @property
    def needs_every_sync(self) -> bool:
        """Whether `no_sync` must be ignored: a sum that stays aside is never reduced, so its parts must have been."""
        return bool(self._always) or (bool(self._when_long) and self._reductions >= SHORT_SUM)

    def before_backward(self, first: bool, reduces_earlier: bool) -> None:
        """`reduces_earlier` means that this backward also averages what earlier ones have left on each rank."""
        if first:
            self.reset()
        self._backwards += 1
        if reduces_earlier:
            self.before_reducing()
            return
        for shard, dtype in (self._when_long if self._backwards > SHORT_SUM else self._always).items():
            grad, total = shard.grad, self.sums.get(shard)
            if grad is None:
                self.sums.pop(shard, None)
                continue
            if total is None:
                self.sums[shard] = grad.to(dtype, copy=True)
            else:  # whatever has been zeroed or clipped since takes its new value
                torch.where(total.to(grad.dtype) == grad, total, grad.to(dtype), out=total)
            grad.zero_()

    def before_reducing(self) -> None:
        """Local sums travel in `.grad`, which already shows them."""
        self._reductions += 1
        self.sums.clear()

    def after_backward(self, shards: Iterable[Shard]) -> None:
        for shard in shards if self.sums else ():
            if (total := self.sums.get(shard)) is not None and (grad := shard.grad) is not None:
                grad.copy_(total.add_(grad))

    def reset(self) -> None:
        self._backwards = self._reductions = 0
        self.sums.clear()


def _dtypes(shards: list[Shard], policy: Policy, is_long: bool) -> dict[Shard, torch.dtype]:
    dtypes = {shard: held_aside_in(shard.plan, policy, is_long) for shard in shards}
    return {shard: dtype for shard, dtype in dtypes.items() if dtype is not None}
