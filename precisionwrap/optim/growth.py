"""`clip.max_growth`: each tensor's gradient norm is bounded by a multiple of its own running mean."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from precisionwrap.optim.clip import multiply_
from precisionwrap.optim.norm import upload
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

_RATE = 0.1  # at which a mean follows the bounded norm


def multiply_by_gates(shards: Sequence[Shard], gates: Mapping[Shard, Tensor]) -> None:
    """For an optimizer that cannot take the factors of `Growth.bound` along."""
    for shard in shards:
        if (grad := shard.grad) is not None:
            multiply_([grad], gates[shard])


class Growth:
    """The running means. They are equal on all ranks, and stay on the device."""

    def __init__(self, limit: float, runtimes: Sequence[Runtime]) -> None:
        self._limit = limit
        self._models = [runtime.gradients.trainable for runtime in runtimes]
        self._positions = {shard: i for i, shard in enumerate(s for model in self._models for s in model)}
        # Zero stands for a tensor that has had no gradient but zeros.
        self._means = torch.zeros(len(self._positions), dtype=torch.float32, device=runtimes[0].world.device)

    def bound(self, shards: Sequence[Shard], norms: Tensor) -> Tensor:
        """The fp32 factor that brings each norm within its bound. Moves the means of those that are finite."""
        positions = upload([self._positions[shard] for shard in shards], torch.int64, self._means.device)
        means = self._means[positions].to(norms.dtype)
        is_first = means == 0
        bounded = norms.where(is_first, torch.minimum(norms, means * self._limit))
        moved = bounded.where(is_first, means + (bounded - means) * _RATE)
        counts = norms.isfinite() & (norms > 0)
        self._means[positions] = moved.where(counts, means).clamp(max=torch.finfo(torch.float32).max).float()
        return (bounded / norms).where(counts, 1.0).float()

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
