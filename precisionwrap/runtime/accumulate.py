"""Sums over micro-batches in `accumulate_dtype`, where adding into `.grad` would use another dtype."""

from collections.abc import Iterable

import torch
from torch import Tensor

from precisionwrap.errors import warn
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy import Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.shards.shard import Shard

MANY_MICRO_BATCHES = 8


def _sum_dtype(tensor: TensorPlan, policy: Policy) -> torch.dtype:
    if policy.reproducible:
        return torch.float32
    return tensor.storage if tensor.kept else policy.accumulate_dtype or tensor.storage


def held_aside_in(tensor: TensorPlan, policy: Policy) -> torch.dtype | None:
    """The dtype of the tensor's sum over micro-batches, if that needs memory beside `.grad`."""
    dtype = _sum_dtype(tensor, policy)
    # An all-reduce carries all of `.grad`, so a narrow one would round the earlier sum as well.
    rounded_on_the_way = policy.reduce_dtype not in (tensor.storage, torch.float32)
    return dtype if dtype != tensor.storage or rounded_on_the_way else None


class Accumulator:
    """Moves the running sum aside before a backward, and adds the new gradient to it afterwards.

    `.grad` always shows the sum, rounded once, so stock optimizers and clipping need not know.
    """

    def __init__(self, trainable: list[Shard], policy: Policy) -> None:
        self._dtypes: dict[Shard, torch.dtype] = {}  # of each sum that is held aside
        self.sums: dict[Shard, Tensor] = {}
        self._narrow: torch.dtype | None = None
        self._count = 0
        for shard in () if policy.reproducible else trainable:  # `OrderedSum` then holds the sums
            if (dtype := held_aside_in(shard.plan, policy)) is not None:
                self._dtypes[shard] = dtype
            if (dtype := _sum_dtype(shard.plan, policy)) != torch.float32:
                self._narrow = dtype

    @property
    def needs_every_sync(self) -> bool:
        """A sum that is set aside is never reduced again, so its parts must have been."""
        return bool(self._dtypes)

    def before_backward(self, first: bool) -> None:
        self._count = 1 if first else self._count + 1
        if self._count == MANY_MICRO_BATCHES and self._narrow is not None:
            warn(
                f"{self._count} or more micro-batches are adding up in {dtype_name(self._narrow)}, which "
                "rounds the sum each time. Set accumulate_dtype: float32, for 4 more bytes a parameter."
            )
            self._narrow = None
        for shard, dtype in self._dtypes.items():
            grad, total = shard.grad, self.sums.get(shard)
            if grad is None:
                self.sums.pop(shard, None)
                continue
            if total is None:
                self.sums[shard] = grad.to(dtype, copy=True)
            else:  # whatever has been zeroed or clipped since takes its new value
                torch.where(total.to(grad.dtype) == grad, total, grad.to(dtype), out=total)
            grad.zero_()

    def after_backward(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if (total := self.sums.get(shard)) is not None and (grad := shard.grad) is not None:
                grad.copy_(total.add_(grad))

    def reset(self) -> None:
        self._count = 0
        self.sums.clear()
