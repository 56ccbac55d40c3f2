"""The share of a step's updates that rounding lost, from a sample of the weights."""

import torch
from torch import Tensor, nn

from precisionwrap.runtime.runtime import runtime_of

_TENSORS, _ELEMENTS = 32, 512


class LostUpdates:
    """Call `before` between backward and step, and `after` once the step is done."""

    def __init__(self, model: nn.Module) -> None:
        self._runtime = runtime_of(model)
        # Matrices hold nearly all of the weights, and norms, if kept, lose nothing.
        trainable = [shard for shard in self._runtime.shards() if shard.plan.trainable]
        shards = [shard for shard in trainable if len(shard.shape) >= 2] or trainable
        self._shards = shards[:: max(1, len(shards) // _TENSORS) | 1]
        self._samples: list[tuple[Tensor, Tensor, Tensor]] = []

    def before(self) -> None:
        self._samples = []
        if self._runtime.policy.update != "nearest":  # a weight that stays put has had its fair chance
            return
        for shard in self._shards:
            if (grad := shard.grad) is not None:
                stride = max(1, len(grad) // _ELEMENTS) | 1  # odd, so that it does not follow one column
                weights = shard.local[::stride]
                self._samples.append((weights, weights.clone(), grad[::stride] != 0))

    def after(self) -> float:
        """Of the sampled weights that had a gradient, the share that did not change. Collective."""
        world = self._runtime.world
        counts = torch.zeros(2, device=world.device)
        for weights, before, due in self._samples:
            counts += torch.stack([(due & (weights == before)).sum(), due.sum()])
        lost, total = world.stack(counts).sum(0).tolist()
        return lost / max(1.0, total)
