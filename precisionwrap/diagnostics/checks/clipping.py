"""Clipping by the wrong norm: one shard's, or one that still carries the loss scale."""

import math

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.records import Clip
from precisionwrap.diagnostics.run import Run

# Wider than the rounding of a factor that is measured on 16-bit gradients.
_SAME = 0.02
# The thresholds that people mean for unscaled gradients.
_SMALLEST_USUAL, _LARGEST_USUAL = 0.01, 10


def clip_before_unscale(run: Run) -> Finding | None:
    for clip in [clip for record in run.records for clip in record.clips] + _clips_by_hand(run):
        # Multiplying the threshold by the scale is a sound way to clip scaled gradients.
        if clip.scale > 1 and (clip.limit <= _LARGEST_USUAL or clip.limit / clip.scale < _SMALLEST_USUAL):
            what, key = ("a value", "clip_value") if clip.by_value else ("a norm", "max_norm")
            message = (
                f"Gradients are clipped to {what} of {clip.limit:.3g} while they are {clip.scale:.0f} times "
                f"too large, so the real threshold is {clip.limit / clip.scale:.2g}."
            )
            if not clip.by_value and (norms := [norm for norm in run.grad_norm if math.isfinite(norm)]):
                message += f" Their norm is {norms[0]:.3g}."
            return Finding("clip-before-unscale", message, [], {key: clip.limit, "loss_scale": clip.scale})
    return None


def _clips_by_hand(run: Run) -> list[Clip]:
    """Averaging also shrinks scaled gradients. Only a clip brings them to the same norm at every step."""
    shrunk = [
        (float(run.grad_norm[r.step - 1]) * r.loss_scale * r.shrink_while_scaled, r.loss_scale)
        for r in run.records
        if r.rank == run.ranks[0] and r.samples and not r.clips and r.shrink_while_scaled < 1 - _SAME
    ]
    factors = {r.shrink_while_scaled for r in run.records if r.shrink_while_scaled < 1 - _SAME}
    if len(shrunk) < 2 or _agree(list(factors)) or not _agree([norm for norm, _ in shrunk]):
        return []
    norm, scale = shrunk[0]
    return [Clip(norm, None, scale)]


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
