"""Sums over micro-batches in `accumulate_dtype`, where adding into `.grad` would use another dtype."""

import torch

from precisionwrap.errors import warn
from precisionwrap.policy import Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.shards.shard import Shard

MANY_MICRO_BATCHES = 8


class Accumulator:
    """Moves the running sum aside before a backward, and adds the new gradient to it afterwards.

    `.grad` always shows the sum, rounded once, so stock optimizers and clipping need not know.
    """

    def __init__(self, shards: list[Shard], policy: Policy) -> None:
        self._aside: list[tuple[Shard, torch.dtype]] = []
        self._narrow: torch.dtype | None = None
        self._count = 0
        for shard in shards:
            if not shard.plan.trainable:
                continue
            storage = shard.plan.storage
            dtype = storage if shard.plan.kept else policy.accumulate_dtype or storage
            # An all-reduce carries all of `.grad`, so a narrow one would round the earlier sum as well.
            if dtype != storage or policy.reduce_dtype not in (storage, torch.float32):
                self._aside.append((shard, dtype))
            if dtype != torch.float32:
                self._narrow = dtype

    @property
    def needs_every_sync(self) -> bool:
        """A sum that is set aside is never reduced again, so its parts must have been."""
        return bool(self._aside)

    def before_backward(self, first: bool) -> None:
        self._count = 1 if first else self._count + 1
        if self._count == MANY_MICRO_BATCHES and self._narrow is not None:
            warn(
                f"{self._count} or more micro-batches are adding up in {dtype_name(self._narrow)}, which "
                "rounds the sum each time. Set accumulate_dtype: float32, for 4 more bytes a parameter."
            )
            self._narrow = None
        for shard, dtype in self._aside:
            grad, total = shard.grad, shard.accumulator
            if grad is None:
                shard.accumulator = None
                continue
            if total is None:
                shard.accumulator = grad.to(dtype, copy=True)
            else:  # whatever has been zeroed or clipped since takes its new value
                torch.where(total.to(grad.dtype) == grad, total, grad.to(dtype), out=total)
            grad.zero_()

    def after_backward(self) -> None:
        for shard, _ in self._aside:
            if shard.accumulator is not None and (grad := shard.grad) is not None:
                grad.copy_(shard.accumulator.add_(grad))

    def reset(self) -> None:
        self._count = 0
        for shard, _ in self._aside:
            shard.accumulator = None
