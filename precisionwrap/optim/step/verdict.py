"""What a step learns from its one read of the gradients, and what each is then to be multiplied by."""

from collections.abc import Mapping, Sequence

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.backends import lockstep
from precisionwrap.backends.edits import refuse_lost
from precisionwrap.clipping.clip import EPSILON
from precisionwrap.clipping.norm import measure
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.state import Measurement
from precisionwrap.optim.step.growth import Growth
from precisionwrap.ranks.devices import upload
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


def combine(norms: Sequence[float], norm_type: float) -> float:
    norm = norms[0] if len(norms) == 1 else numpy.linalg.norm(norms, norm_type)
    # Rounded to fp32, where it fits: fp64's last bits depend on the sharding.
    return float(numpy.float32(norm) if norm < 1e38 else norm)


def refuse_parted_ranks(have_parted: bool, runtimes: Sequence[Runtime]) -> None:
    """`have_parted` is the same on all ranks, so they can confer on the cause."""
    if not have_parted:
        return
    for runtime in runtimes:
        refuse_lost(
            [name for names in runtime.ranks.all.gather(runtime.backend.edits.take_lost()) for name in names]
        )
    raise PolicyError(
        f"Ranks called different units in this step, which mixes up sharded weights. {lockstep.WAY_OUT}"
    )


class Verdict:
    """Making one is collective, and is the step's one read from the device."""

    def __init__(self, runtimes: Sequence[Runtime], shards: Sequence[Shard], max_norm: float) -> None:
        self._runtimes, self._clip, self._max_norm = runtimes, runtimes[0].policy.clip, max_norm
        owners = {shard: runtime.gradients for runtime in runtimes for shard in runtime.gradients.trainable}
        self._owners = {shard: owners[shard] for shard in shards}
        self._by_hand = {shard: m for shard in shards if (m := owners[shard].clipping_of(shard))}
        self._measurements = self._measure()

        rows = [torch.stack([m.norm, m.first_non_finite, m.call_mismatch]) for m in self._measurements]
        norms, indices, mismatches = zip(*torch.stack(rows).tolist(), strict=True)
        refuse_parted_ranks(any(mismatches), runtimes)
        self.norm = combine(norms, self._clip.norm_type)
        firsts = zip(self._measurements, indices, strict=True)
        # The name of a gradient that is not finite.
        self.culprit = next((m.shards[int(i)].name for m, i in firsts if i < len(m.shards)), None)

    def _measure(self) -> list[Measurement]:
        """Gradients that `clip_grad_norm_` has clipped are not measured again."""
        measurements = list(dict.fromkeys(self._by_hand.values()))
        rest = self._owners.keys() - self._by_hand.keys()
        if rest or not measurements:
            measurements.append(measure(self._runtimes, rest, self._clip.norm_type))
        return measurements

    def factors(self) -> dict[Shard, float]:
        """For each gradient, the one number that both unscales and clips it."""
        shrink = min(1.0, self._max_norm / (self.norm + EPSILON))
        return {
            shard: (1.0 if shard in self._by_hand else shrink) / gradients.scale_of(shard)
            for shard, gradients in self._owners.items()
        }

    def gates_and_norms(
        self, growth: Growth | None, optimizers: Mapping[Shard, Optimizer]
    ) -> tuple[dict[Shard, Tensor], dict[Shard, Tensor]]:
        """`max_growth`'s further factors, which bound what clipping has left, and the norms that result.

        Both are empty if the policy has no use for each tensor's norm.
        """
        if growth is None and all(runtime.policy.state_dtype != torch.int8 for runtime in self._runtimes):
            return {}, {}
        measured = self._measurements[-1]
        if self._by_hand:  # their norms have changed since they were measured
            measured = measure(self._runtimes, self._owners.keys(), self._clip.norm_type)
        assert measured.each is not None
        shards, factors = measured.shards, self.factors()
        shrink = [factors[shard] * measured.loss_scale for shard in shards]
        norms = measured.each * upload(shrink, measured.each.dtype, measured.each.device)
        if growth is None:
            return {}, dict(zip(shards, norms.unbind(), strict=True))
        gates = growth.bound(shards, norms, [optimizers[shard] for shard in shards])
        return dict(zip(shards, gates.unbind(), strict=True)), dict(
            zip(shards, (norms * gates).unbind(), strict=True)
        )
