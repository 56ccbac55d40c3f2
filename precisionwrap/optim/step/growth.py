"""`clip.max_growth`: each tensor's gradient norm is bounded by a multiple of its own running mean.

A tensor's first gradient has no mean to be bounded by. If it was a spike, it stays in Adam's second moment and
damps thousands of steps. But Adam's first step does not depend on the gradient's size. So the first gradient is
bounded afterwards, by the second, and the moments shrink as if it had been bounded in time.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.optim.state.layout import SIZE
from precisionwrap.ranks.devices import upload
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard

_RATE = 0.1  # at which a mean follows the bounded norm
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
        self._steps: Counter[Shard] = Counter()

    def bound(self, shards: Sequence[Shard], norms: Tensor, optimizers: Sequence[Optimizer]) -> Tensor:
        """The fp32 factor that brings each norm within its bound. Moves the means of those that are finite.

        `optimizers` has the one that holds each shard.
        """
        positions = upload([self._positions[shard] for shard in shards], torch.int64, self._means.device)
        signed = self._means[positions].to(norms.dtype)
        counts = norms.isfinite() & (norms > 0)
        means = signed.abs() * self._bound_first(shards, optimizers, norms, signed, counts)

        is_first = means == 0
        bounded = norms.where(is_first, torch.minimum(norms, means * self._limit))
        moved = (-bounded).where(is_first, means + (bounded - means) * _RATE)
        largest = torch.finfo(torch.float32).max
        self._means[positions] = moved.where(counts, signed).clamp(-largest, largest).float()
        return (bounded / norms).where(counts, 1.0).float()

    def _bound_first(
        self,
        shards: Sequence[Shard],
        optimizers: Sequence[Optimizer],
        norms: Tensor,
        signed: Tensor,
        counts: Tensor,
    ) -> Tensor:
        """The factor for each first gradient whose second this is, and 1 for the rest. Shrinks the moments by it."""
        is_adaptive = upload([isinstance(o, _ADAPTIVE) for o in optimizers], torch.bool, norms.device)
        exact = (norms * self._limit / -signed).clamp(max=1).where(is_adaptive & counts & (signed < 0), 1.0)
        # A power of two, so that no moment is rounded again.
        mantissas, _ = torch.frexp(exact)
        factors = (exact / mantissas).clamp(2.0**-60, 1).float()
        for index, (shard, optimizer) in enumerate(zip(shards, optimizers, strict=True)):
            if self._steps[shard] < _OPENING_STEPS and shard.param.grad is not None:
                self._steps[shard] += 1
                _shrink_moments(optimizer, shard, factors[index])
        return factors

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
        self._steps.clear()


def _shrink_moments(optimizer: Optimizer, shard: Shard, factor: Tensor) -> None:
    for key, moment in optimizer.state.get(shard.param, {}).items():
        if key in _POWERS and moment.is_floating_point():
            multiply_([shard.flat(moment)], factor ** _POWERS[key])
