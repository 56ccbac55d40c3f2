"""Where an export's values come from: a live model's shards, or a checkpoint."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from precisionwrap.errors import CheckpointError, some
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import Draw, full_precision


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype

    @property
    def is_castable(self) -> bool:
        """Whether an export's dtype applies to it. It does not to integers and quantised floats."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


def spec_of(plan: TensorPlan) -> Spec:
    # A buffer may have been replaced by one of another shape.
    return Spec(plan.get().shape if plan.is_buffer else plan.shape, plan.storage)


class Values(NamedTuple):
    """A range of a flattened tensor."""

    stored: Tensor  # in its storage dtype
    exact: Tensor  # with any hidden bits; or the average, of which `stored` is a rounding


# For each trainable weight, the 16-bit dtype to whose nearest value it can be rounded without bias, if any.
Dithered = dict[str, torch.dtype | None]


def dithered_dtypes(runtime: Runtime) -> Dithered:
    dtypes = {}
    for shard in runtime.gradients.trainable:
        # Inside `Ema.applied()`, plain 16-bit storage holds the average rounded with noise, to the same effect.
        is_narrow = shard.plan.storage != torch.float32 and not shard.plan.hidden_bits
        holds_average = is_narrow and runtime.applied_average is not None
        dtypes[shard.name] = shard.plan.storage if holds_average else shard.dithered_in
    return dtypes


class Source(Protocol):
    """A model's tensors, each by its first name."""

    dithered: Dithered
    draw: Draw  # for those that are rounded stochastically

    def specs(self, names: list[str]) -> dict[str, Spec]:
        """Raises `CheckpointError` if a tensor cannot be read."""

    def read(self, name: str, start: int, stop: int) -> Values: ...


class LiveSource:
    """Reading is collective: all ranks ask for the same ranges, and all get them."""

    def __init__(self, runtime: Runtime, world: Group) -> None:
        self._world, self._is_sharded = world, runtime.backend.is_sharded
        self._plans = {plan.name: plan for plan in runtime.plan.tensors}
        self._shards = {shard.name: shard for shard in runtime.shards()}
        self._packed = runtime.packed
        self._average = runtime.applied_average or {}
        self.dithered, self.draw = dithered_dtypes(runtime), Draw(runtime.policy.seed, runtime.updates)

    def specs(self, names: list[str]) -> dict[str, Spec]:
        plans = [self._plans[name] for name in names]
        refuse_absent([plan.name for plan in plans if plan.opaque], "are quantised tensor subclasses")
        return {plan.name: spec_of(plan) for plan in plans}

    def read(self, name: str, start: int, stop: int) -> Values:
        shard = self._shards.get(name)
        if shard is None:
            plan = self._plans[name]
            buffer = plan.get().detach().reshape(-1)[start:stop].to(plan.storage, copy=True)
            self._world.broadcast(buffer)
            return Values(buffer, buffer)
        if shard.plan.packed:
            dequantised = self._packed.read(shard.plan, start, stop)
            return Values(dequantised, dequantised)
        stored = self._gather(shard, shard.local, start, stop)
        if shard in self._average:
            return Values(stored, self._gather(shard, self._average[shard], start, stop).float())
        hidden = None if shard.hidden is None else self._gather(shard, shard.hidden, start, stop)
        return Values(stored, full_precision(stored, hidden))

    def _gather(self, shard: Shard, piece: Tensor, start: int, stop: int) -> Tensor:
        """A range of the whole, from each rank's `piece`, which is laid out like its shard."""
        return shard.gather_range(piece, self._world, start, stop) if self._is_sharded else piece[start:stop]


def refuse_absent(names: list[str], why: str) -> None:
    if names:
        raise CheckpointError(
            f"{some(names)} {why}, so the export would be incomplete. Export a model with plain weights."
        )
