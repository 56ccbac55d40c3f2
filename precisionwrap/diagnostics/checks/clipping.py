"""Clipping by the wrong norm: one shard's, or one that still carries the loss scale."""

import math
from dataclasses import dataclass

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.records import Clip
from precisionwrap.diagnostics.run import Run

# Wider than the rounding of a factor that is measured on 16-bit gradients.
_SAME = 0.02
_LARGEST_FLOAT16 = 65504.0
_MOST_DIGITS = 4  # that can be told in a threshold that was measured


@dataclass
class _ScaledClip:
    """A clip of gradients that carry a loss scale, at one step."""

    clip: Clip
    size: float  # of the scaled gradients: the norm or the element that the limit was held against
    knows_scale: bool  # the script asked its scaler for the scale, or applies it by hand

    @property
    def real_limit(self) -> float:
        return self.clip.limit / self.clip.scale

    @property
    def matters(self) -> bool:
        """Whether it does something else than the same clip would do after unscaling."""
        size = self.size if math.isfinite(self.size) else _LARGEST_FLOAT16  # it overflowed
        return max(size, size / self.clip.scale) > self.clip.limit


def clip_before_unscale(run: Run) -> Finding | None:
    for steps in _scaled_clips(run):
        if not _is_multiplied(steps) and (mattering := [step for step in steps if step.matters]):
            return _finding(mattering)
    return None


def doubts(run: Run) -> list[str]:
    """Notes on clips of scaled gradients that are no finding, but may still be a mistake."""
    notes = []
    for steps in _scaled_clips(run):
        first, matters = steps[0], any(step.matters for step in steps)
        if not _is_multiplied(steps):
            if not matters and math.isfinite(first.clip.limit):
                notes.append(
                    f"Gradients are clipped at {first.clip.limit:.4g} while they carry a loss scale. They did "
                    "not reach that in the watched steps, but may later. Unscale before clipping."
                )
        elif matters and not _scale_changes(steps):
            notes.append(
                f"Gradients are clipped at {first.clip.limit:.4g} while they are scaled. That is taken to be "
                f"{first.real_limit:.4g} times the loss scale. If it is not meant so, unscale before clipping."
            )
    return list(dict.fromkeys(notes))


def _finding(steps: list[_ScaledClip]) -> Finding:
    clip = steps[0].clip
    what, key = ("a value", "clip_value") if clip.by_value else ("a norm", "max_norm")
    factor = f"{clip.scale:.0f} times too large" if clip.scale >= 2 else f"scaled by {clip.scale:.3g}"
    message = (
        f"Gradients are clipped to {what} of {clip.limit:.4g} while they are {factor}, so the real "
        f"threshold is {steps[0].real_limit:.2g}."
    )
    norms = [step.size / step.clip.scale for step in steps if math.isfinite(step.size)]
    if norms and not clip.by_value:
        message += f" Their norm is {norms[0]:.3g}."
    return Finding("clip-before-unscale", message, [], {key: clip.limit, "loss_scale": clip.scale})


def _scaled_clips(run: Run) -> list[list[_ScaledClip]]:
    """For each of the script's clips on each rank, the steps at which it met scaled gradients."""
    by_hand = _clips_by_hand(run)
    found: dict[tuple[int, int, int, bool], list[_ScaledClip]] = {}
    for record in run.records:
        for index, clip in enumerate(record.clips or by_hand.get((record.rank, record.step), [])):
            if clip.scale == 1 or not record.samples:
                continue
            size = clip.largest if clip.by_value else clip.norm
            if size is None:
                size = float(run.grad_norm[record.step - 1]) * record.loss_scale
            scaled = _ScaledClip(clip, size, knows_scale=record.asked_for_scale or record.loss_scale == 1)
            found.setdefault((record.rank, record.optimizer, index, clip.by_value), []).append(scaled)
    return list(found.values())


def _is_multiplied(steps: list[_ScaledClip]) -> bool:
    """Whether the script multiplies its threshold by the scale, which is a sound way to clip.

    A scale that changes shows it. Otherwise the sign is that people write round numbers: under a scale of
    512, a limit of 17920 was written as 35, and a limit of 35 was not written as 0.068359375.
    """
    if _scale_changes(steps):
        if _agree([step.clip.limit for step in steps]):
            return False
        if _agree([step.real_limit for step in steps]):
            return True
    limit, real = steps[0].clip.limit, steps[0].real_limit
    if _digits(real) != _digits(limit):
        return _digits(real) < _digits(limit)
    # Both are as round, like 32 and 0.25. Only a script that knows the scale can have multiplied by it.
    return steps[0].knows_scale and limit > 1 and real >= 0.1


def _scale_changes(steps: list[_ScaledClip]) -> bool:
    return not _agree([step.clip.scale for step in steps])


def _digits(number: float) -> int:
    """How many significant digits it takes to write."""
    for digits in range(1, _MOST_DIGITS):
        if math.isclose(float(f"{number:.{digits}g}"), number, rel_tol=10.0**-_MOST_DIGITS):
            return digits
    return _MOST_DIGITS


def _clips_by_hand(run: Run) -> dict[tuple[int, int], list[Clip]]:
    """By rank and step. Averaging also shrinks scaled gradients, but only a clip brings them to the same
    norm at every step."""
    shrunk = {}
    for r in run.records:
        if r.rank == run.ranks[0] and r.samples and not r.clips and r.shrink_while_scaled < 1 - _SAME:
            norm = float(run.grad_norm[r.step - 1]) * r.loss_scale
            shrunk[r.rank, r.step] = [Clip(norm * r.shrink_while_scaled, norm, r.loss_scale)]
    factors = {r.shrink_while_scaled for r in run.records if r.shrink_while_scaled < 1 - _SAME}
    if len(shrunk) < 2 or _agree(list(factors)) or not _agree([clip.limit for [clip] in shrunk.values()]):
        return {}
    return shrunk


def local_clip(run: Run) -> Finding | None:
    sharded = [name for name, series in run.tensors.items() if series.spec.sharded] or run.split_by_hand()
    for step in range(1, run.steps + 1) if sharded else ():
        for records in zip(*run.by_rank(step), strict=False):
            for clips in zip(*([c for c in r.clips if not c.by_value] for r in records), strict=False):
                norms = [clip.norm / clip.scale for clip in clips if clip.norm is not None]
                # A norm that was reduced over ranks is equal to the bit, even where nothing was clipped.
                if math.isfinite(clips[0].limit) and not _agree([c.norm or 0.0 for c in clips], 1e-6):
                    message = (
                        f"Each rank clips its shard by that shard's norm: {min(norms):.3g} to "
                        f"{max(norms):.3g} at step {step}, when the whole gradient's was "
                        f"{run.grad_norm[step - 1]:.3g}. That changes its direction, and lets it exceed the "
                        "threshold."
                    )
                    return Finding("local-clip", message, sharded, {"step": step, "norms": norms})
            factors = [record.shrink for record in records if record.shrink is not None]
            if not _agree(factors):
                message = (
                    f"Between backward and step {step}, ranks multiply their shards of the gradient by "
                    f"different factors, from {min(factors):.3g} to {max(factors):.3g}. A clip by the whole "
                    "gradient's norm would use one."
                )
                return Finding("local-clip", message, sharded, {"step": step, "factors": factors})
    return None


def _agree(values: list[float], tolerance: float = _SAME) -> bool:
    if not values or not all(map(math.isfinite, values)):
        return True
    return max(values) - min(values) <= tolerance * max(values)
