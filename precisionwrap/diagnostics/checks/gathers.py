"""A loss that is computed from an all-gather with no backward."""

import math

import numpy as np

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.records import Gather, Record
from precisionwrap.diagnostics.run import Run

# Ranks that compute one loss differ only by the order of their sums.
_SAME = 0.01


def detached_gather(run: Run) -> Finding | None:
    """Putting a rank's own slice back is sound if all ranks compute one loss, and each multiplies it by
    their number. Each then finds the whole gradient of its slice, and the average over ranks is exact."""
    cut, unscaled = set(), set()
    for record in run.records if run.world > 1 else ():
        for gather in filter(_needs_gradient, record.gathers):
            scaled = _is_scaled(gather, record.backwards)
            # An overflow under a loss scale hides the gradient, which leaves the factor as the only sign.
            if scaled and gather.gradient is not None and not np.isfinite(gather.gradient).all():
                continue
            if not _has_one_loss(gather, run.at(record.step)):
                cut.add(gather.site)
            elif not scaled:
                unscaled.add(gather.site)
    if cut:
        message = (
            f"The loss is computed from an all-gather that has no backward. Of the {run.world} ranks' losses "
            "that depend on a gathered tensor, at most its own rank's sends it a gradient."
        )
    elif unscaled:
        message = (
            "All ranks compute one loss from an all-gather that has no backward, each with its own slice put "
            "back. Their gradients should be added, but are averaged, and the loss is not multiplied by the "
            "number of ranks. So all that comes before the gather gets too small a gradient by that factor."
        )
    else:
        return None
    return Finding("detached-gather", message, sorted(cut or unscaled), {"ranks": run.world})


def _needs_gradient(gather: Gather) -> bool:
    """A statistic is meant to be a constant. Added to the loss, it is a term that trains nothing, unless
    it comes from losses that are trained anyway: then it is a baseline, or is there for the log."""
    return "values" in gather.roles or ("term" in gather.roles and not gather.of_losses)


def _has_one_loss(gather: Gather, records: list[Record]) -> bool:
    """Whether all ranks that took part found the same gradient for the joined tensor."""
    if (own := gather.gradient) is None:
        return False
    agreeing = {
        record.rank
        for record in records
        for other in record.gathers
        if other.site == gather.site
        and other.gradient is not None
        and other.gradient.shape == own.shape
        and np.linalg.norm(other.gradient - own) <= _SAME * np.linalg.norm(own)
    }
    return len(agreeing) >= gather.ranks


def _is_scaled(gather: Gather, micro_batches: int) -> bool:
    wanted = gather.ranks, gather.ranks / max(micro_batches, 1)
    return any(math.isclose(factor, one) for factor in gather.factors for one in wanted)
