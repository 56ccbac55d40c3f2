"""`clip.max_growth`: each tensor's gradient norm is bounded by a multiple of its own running mean.

A tensor's first gradient has no mean to be bounded by. If it was a spike, it stays in Adam's second moment and
damps thousands of steps. But Adam's first step does not depend on the gradient's size. So the first gradient is
bounded afterwards, by the second, and the moments shrink as if it had been bounded in time.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.codegen import fusion
from precisionwrap.numerics import gates
from precisionwrap.optim.state.layout import SIZE
from precisionwrap.optim.step.roster import Roster
from precisionwrap.ranks.devices import constant, upload
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard

_ADAPTIVE = (optim.Adam, optim.Adamax, optim.NAdam, optim.RMSprop)
# The power of the gradient that each of their moments holds. 8-bit ones both follow their size.
_POWERS = {
    "exp_avg": 1,
    "exp_inf": 1,
    "grad_avg": 1,
    SIZE: 1,
    "exp_avg_sq": 2,
    "max_exp_avg_sq": 2,
    "square_avg": 2,
}
# The host cannot see which gradient is a tensor's second that is not zero: under LoRA, the first few are zero.
# So it passes over the moments in this many steps.
_OPENING_STEPS = 8


class Growth:
    """The running means. They are equal on all ranks, and stay on the device."""

    def __init__(self, limit: float, models: ModelSet) -> None:
        self._limit = limit
        self._models = [runtime.gradients.trainable for runtime in models]
        self._positions = {shard: i for i, shard in enumerate(s for model in self._models for s in model)}
        # Zero stands for a tensor that has had no gradient but zeros, and a minus sign for one that has had one.
        self._means = torch.zeros(len(self._positions), dtype=torch.float32, device=models.device)
        self._opening_steps_left = dict.fromkeys(
            self._positions, _OPENING_STEPS
        )  # of those that have any left

    def bound(
        self, shards: Sequence[Shard], norms: Tensor, roster: Roster, *, may_skip: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The gate that brings each norm within its bound, and the norm that results. Moves the running means.

        If it `may_skip`, a norm that is not finite gets a gate of NaN.
        """
        device = norms.device
        positions = constant(tuple([self._positions[shard] for shard in shards]), torch.int64, device)
        is_adaptive = tuple([isinstance(roster.held[shard].optimizer, _ADAPTIVE) for shard in shards])
        result, bounded, means, for_first = fusion.per_element(
            gates.bound_or_skip if may_skip else gates.bound,
            norms,
            self._means.index_select(0, positions),
            constant((self._limit,) * len(shards), norms.dtype, device),
            constant(is_adaptive, torch.float32, device),
        )
        self._means.index_copy_(0, positions, means)
        if not self._opening_steps_left.keys().isdisjoint(shards):
            self._bound_first_gradients(shards, for_first, roster)
        return result, bounded

    def _bound_first_gradients(self, shards: Sequence[Shard], factors: Tensor, roster: Roster) -> None:
        left = self._opening_steps_left
        for index, shard in enumerate(shards):
            if shard in left and shard.param.grad is not None:
                _shrink_moments(roster.held[shard].optimizer, shard, factors[index])
                left[shard] -= 1
                if not left[shard]:
                    del left[shard]

    def state_dict(self) -> list[dict[str, float]]:
        """For each model, the means by name."""
        means = self._means.tolist()
        return [{shard.name: means[self._positions[shard]] for shard in model} for model in self._models]

    def load_state_dict(self, saved: Sequence[Mapping[str, float]]) -> None:
        """A tensor with no saved mean starts afresh."""
        means = [0.0] * len(self._positions)
        for model, by_name in zip(self._models, saved, strict=False):
            for shard in model:
                means[self._positions[shard]] = by_name.get(shard.name, 0.0)
        self._means.copy_(upload(means, torch.float32, self._means.device))
        self._opening_steps_left = dict.fromkeys(self._positions, _OPENING_STEPS)


def _shrink_moments(optimizer: Optimizer, shard: Shard, factor: Tensor) -> None:
    for key, moment in optimizer.state.get(shard.param, {}).items():
        if key in _POWERS and moment.is_floating_point():
            multiply_([shard.flat(moment)], factor ** _POWERS[key])
