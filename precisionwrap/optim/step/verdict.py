"""What a step learns from its one read of the gradients, and what each is then to be multiplied by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from precisionwrap.backends import lockstep
from precisionwrap.backends.edits import refuse_lost
from precisionwrap.clipping.clip import clip_factor
from precisionwrap.clipping.norm import joint_norm_on_host, measure
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.state import Measurement
from precisionwrap.optim.step.driver import Outcome
from precisionwrap.optim.step.growth import Growth
from precisionwrap.optim.step.roster import Roster
from precisionwrap.optim.step.stepper import Batch
from precisionwrap.ranks.devices import upload
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    clipped: Mapping[Shard, Measurement]  # the gradients that the loop has clipped
    measured: Measurement  # of all the gradients, if the loop has clipped none


def read_verdict(models: ModelSet, roster: Roster) -> Verdict:
    """Measure the gradients, but for those that the loop has. Collective, and the step's one host sync."""
    norm_type, clipped = models.policy.clip.norm_type, models.clipped(roster.held)
    measurements = list(dict.fromkeys(clipped.values()))
    if (rest := roster.held.keys() - clipped.keys()) or not measurements:
        measurements.append(measure(models, rest, norm_type))

    rows = [torch.stack([m.norm, m.first_non_finite, m.call_mismatch]) for m in measurements]
    norms, firsts, mismatches = zip(*torch.stack(rows).tolist(), strict=True)
    if any(mismatches):
        refuse_parted_ranks(models)
    norm = joint_norm_on_host(norms, norm_type)
    if math.isfinite(norm):
        return Verdict(Outcome(norm, skipped=False, not_finite=None), clipped, measurements[-1])
    names = [m.shards[int(i)].name for m, i in zip(measurements, firsts, strict=True) if i < len(m.shards)]
    return Verdict(
        Outcome(norm, skipped=True, not_finite=names[0] if names else "the model"), clipped, measurements[-1]
    )


def whole_batch(
    verdict: Verdict, models: ModelSet, roster: Roster, max_norm: float, growth: Growth | None
) -> Batch:
    """All of a step's tensors. Factors unscale and clip, and gates bound what clipping has left."""
    shrink = clip_factor(max_norm, verdict.outcome.norm)

    def factors(shards: list[Shard]) -> dict[Shard, float]:
        scales = models.scales(shards)
        return {shard: (1.0 if shard in verdict.clipped else shrink) / scales[shard] for shard in shards}

    if growth is None and all(runtime.policy.state_dtype != torch.int8 for runtime in models):
        return Batch(factors(list(roster.held)))
    measured = verdict.measured
    if verdict.clipped:  # their norms have changed since they were measured
        measured = measure(models, roster.held, models.policy.clip.norm_type)
    assert measured.each is not None
    each_factor = factors(list(measured.shards))
    for_unscaled = [factor * measured.loss_scale for factor in each_factor.values()]
    norms = measured.each * upload(for_unscaled, measured.each.dtype, measured.each.device)
    if growth is None:
        return Batch(each_factor, norms=norms)
    return Batch(each_factor, *growth.bound(measured.shards, norms, roster))


def refuse_parted_ranks(models: ModelSet) -> None:
    """Raise, once all ranks know that they have parted. They confer on the cause."""
    for runtime in models:
        lost = runtime.ranks.all.gather(runtime.backend.edits.take_lost())
        refuse_lost([name for names in lost for name in names])
    raise PolicyError(
        f"Ranks called different units in this step, which mixes up sharded weights. {lockstep.WAY_OUT}"
    )
