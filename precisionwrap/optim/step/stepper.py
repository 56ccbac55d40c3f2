"""The interface of a way to step, and what it is given.

- A *factor* is a number on the host that multiplies a gradient. It unscales and clips.
- A *gate* is an fp32 number on the device, equal on all ranks, that multiplies a gradient too. If it is NaN, the
  tensor's weight and its state on the device stay as they were. So a gradient is bounded or skipped with no host sync.
- A step's *count* numbers it among all updates of its models. It keys the rounding noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.internals import torch_private
from precisionwrap.optim import guards
from precisionwrap.optim.state.layout import ParamGroup
from precisionwrap.optim.state.undo import UndoLog
from precisionwrap.policy import has_update_rule
from precisionwrap.ranks.devices import constant
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard


@dataclass(frozen=True)
class Batch:
    """Tensors that are updated together, and what multiplies their gradients. All ranks have the same batches."""

    factors: Mapping[Shard, float]
    # These two are vectors in the order of `factors`, if the policy has a use for them.
    gates: Tensor | None = None
    norms: Tensor | None = None  # of each gradient, times its factor and its gate

    @cached_property
    def gate_of(self) -> dict[Shard, Tensor]:
        return {} if self.gates is None else dict(zip(self.factors, self.gates.unbind(), strict=True))

    @property
    def has_one_factor(self) -> bool:
        return len(set(self.factors.values())) <= 1

    def only(self, shards: Collection[Shard]) -> "Batch":
        """The part of it that lies in `shards`."""
        factors = {shard: factor for shard, factor in self.factors.items() if shard in shards}
        if len(factors) == len(self.factors):
            return self
        if not factors:
            return Batch({})
        positions = tuple([i for i, shard in enumerate(self.factors) if shard in factors])

        def chosen(vector: Tensor | None) -> Tensor | None:
            return (
                None
                if vector is None
                else vector.index_select(0, constant(positions, torch.int64, vector.device))
            )

        return Batch(factors, chosen(self.gates), chosen(self.norms))

    def by_factor(self) -> dict[float, list[Shard]]:
        """The shards that have a gradient."""
        shards: dict[float, list[Shard]] = {}
        for shard, factor in self.factors.items():
            if shard.shaped_grad is not None:
                shards.setdefault(factor, []).append(shard)
        return shards


class Stepper(ABC):
    """Carries out one inner optimizer's updates. Its groups and its state stay in the optimizer.

    A tensor's result does not depend on which others are in its batch.

    Args:
        models: Those whose weights it holds. They share an update rule.
        groups: The group of each trainable shard that it holds.
    """

    def __init__(self, optimizer: Optimizer, models: ModelSet, groups: Mapping[Shard, ParamGroup]) -> None:
        self.optimizer, self.models, self.groups = optimizer, models, groups
        self.policy, self.device = models.policy, models.device
        self._undo = UndoLog(optimizer)

    @abstractmethod
    def _update(self, batch: Batch, count: int) -> None:
        """Update each of the batch's tensors that has a gradient, which is read times its factor and its gate."""

    def step(self, batch: Batch, count: int) -> None:
        """A whole step, with the optimizer's step hooks."""
        batch = self._apply_factors(batch)  # so that hooks see the gradients as the optimizer will
        with self.hooks():
            self.update(batch, count)

    def update(self, batch: Batch, count: int) -> None:
        """A part of a step, with no hooks. The caller turns autograd off."""
        if batch.factors:
            self._remember(batch)
            self._update(self._apply_factors(batch), count)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Fire the optimizer's step hooks, and torch's global ones, around the updates that make up a step."""
        before, after = torch_private.step_hooks(self.optimizer)
        with guards.trusted():
            for hook in before:
                hook(self.optimizer, (self.optimizer,), {})
        yield
        for hook in after:
            hook(self.optimizer, (self.optimizer,), {})

    def take_back(self, shards: Iterable[Shard]) -> None:
        """Undo what the host noted of these shards' latest update, whose gates turned out to be NaN."""
        for shard in shards:
            self._undo.take_back(shard)

    def _remember(self, batch: Batch) -> None:
        """Note what `take_back` will need."""
        for shard in batch.factors:
            if batch.gates is None:
                self._undo.forget(shard)
            else:
                self._undo.remember(shard)

    def _apply_factors(self, batch: Batch) -> Batch:
        """Multiply the gradients in place, unless the update does so as it reads. Returns what is left to do."""
        if has_update_rule(self.policy):  # a product in 16 bits would be one more rounding
            return batch
        self.models.mark_unscaled(batch.factors)
        if all(factor == 1 for factor in batch.factors.values()):
            return batch
        for factor, shards in batch.by_factor().items():
            if factor != 1:
                grads = [grad for shard in shards if (grad := shard.grad) is not None]
                multiply_(grads, torch.full((), factor, dtype=torch.float32, device=self.device))
        return replace(batch, factors=dict.fromkeys(batch.factors, 1.0))
