"""Several wrapped models that are treated as one."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from precisionwrap.gradients.loss_scale import LossScaler
from precisionwrap.gradients.state import Measurement
from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


class ModelSet:
    """The models that one optimizer steps together, or that one call clips. Usually there is just one.

    They have one norm, one loss scale and one count of updates. The first model speaks for all of them on the
    policy and the device. A method that takes shards hands each to the model that it belongs to.
    """

    def __init__(self, runtimes: Iterable[Runtime]) -> None:
        self._runtimes = list(dict.fromkeys(runtimes))

    def __iter__(self) -> Iterator[Runtime]:
        return iter(self._runtimes)

    @property
    def policy(self) -> Policy:
        return self._runtimes[0].policy

    @property
    def device(self) -> torch.device:
        return self._runtimes[0].device

    @property
    def scaler(self) -> LossScaler:
        return self._runtimes[0].scaler

    @property
    def gradient_ranks(self) -> Group:
        """The ranks that hold any part of the gradients."""
        return max((runtime.ranks.gradient for runtime in self._runtimes), key=lambda group: group.size)

    @property
    def is_sharded(self) -> bool:
        return any(runtime.backend.is_sharded for runtime in self._runtimes)

    def shards(self) -> list[Shard]:
        """All of them, frozen ones too, model by model."""
        return [shard for runtime in self._runtimes for shard in runtime.shards()]

    def by_model(self, shards: Collection[Shard]) -> list[tuple[Runtime, list[Shard]]]:
        """Each model, with those of `shards` that are its own."""
        if len(self._runtimes) == 1:
            return [(self._runtimes[0], list(shards))]
        return [(r, [shard for shard in shards if id(shard.param) in r.shard_of]) for r in self._runtimes]

    # Refusals

    def refuse_while_applied(self, call: str) -> None:
        for runtime in self._runtimes:
            runtime.refuse_while_applied(call)

    def refuse_if_used_up(self, call: str, shards: Collection[Shard], way_out: str) -> None:
        """Raise if `update_in_backward` has updated any of `shards`, and `step()` has yet to come."""
        for runtime in self._runtimes:
            runtime.gradients.early.refuse(call, shards, way_out)

    def take_call_hash(self) -> int:
        """A number that differs between ranks if they have parted. See `Backend.take_call_hash`."""
        return sum(runtime.backend.take_call_hash() for runtime in self._runtimes)

    # The loss scale

    def share_scaler(self) -> None:
        for runtime in self._runtimes:
            runtime.scaler = self.scaler

    def scales(self, shards: Collection[Shard]) -> dict[Shard, float]:
        """The loss scale that each gradient carries."""
        return {s: runtime.gradients.scale_of(s) for runtime, own in self.by_model(shards) for s in own}

    def bring_to_one_scale(self, shards: Sequence[Shard]) -> float:
        """Make all these gradients carry the loss scale that the first one does, which is returned."""
        scale = self.scales(shards[:1])[shards[0]] if shards else 1.0
        for runtime, own in self.by_model(shards):
            runtime.gradients.rescale(own, scale)
        return scale

    def mark_unscaled(self, shards: Collection[Shard]) -> None:
        for runtime in self._runtimes:
            runtime.gradients.mark_unscaled(shards)

    # Clipping by the loop

    def mark_clipped(self, shards: Collection[Shard], measurement: Measurement) -> None:
        for runtime, own in self.by_model(shards):
            if own:
                runtime.gradients.mark_clipped(own, measurement)

    def clipped(self, shards: Collection[Shard]) -> dict[Shard, Measurement]:
        """Those of `shards` that the loop has clipped, each with what was measured before that."""
        return {
            shard: measurement
            for runtime, own in self.by_model(shards)
            for shard in own
            if (measurement := runtime.gradients.clipping_of(shard))
        }

    # A step

    def before_step(self) -> None:
        """Collective."""
        for runtime in self._runtimes:
            runtime.before_step()

    def count_update(self) -> int:
        """A number for an update that none of the models has had, whichever optimizers made the others."""
        count = 1 + max(runtime.updates for runtime in self._runtimes)
        for runtime in self._runtimes:
            runtime.updates, runtime.reloads = count, 0
        return count

    def note_update_of(self, shards: Collection[Shard]) -> None:
        """Those of `shards` that have a gradient are about to change."""
        for runtime, own in self.by_model(shards):
            if own:
                runtime.backend.note_change([shard for shard in own if shard.may_have_gradient])

    def mark_stepped(self, shards: Sequence[Shard]) -> None:
        for runtime in self._runtimes:
            runtime.gradients.mark_stepped(shards)

    @contextmanager
    def clearing(self, params: Iterable[torch.Tensor]) -> Iterator[None]:
        """Around a `zero_grad` of `params`."""
        ids = set(map(id, params))
        with ExitStack() as stack:
            for runtime in self._runtimes:
                own = [shard for key, shard in runtime.shard_of.items() if key in ids]
                stack.enter_context(runtime.gradients.clearing(own))
            yield
