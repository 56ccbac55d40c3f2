"""From a run to its findings. Each check is a function that returns one finding or None."""

import numpy as np

from precisionwrap.diagnostics.checks import clipping, dtypes, gathers, health, underflow, updates
from precisionwrap.diagnostics.checks.advice import with_advice
from precisionwrap.diagnostics.checks.finding import CODES, Finding
from precisionwrap.diagnostics.names import count, percent
from precisionwrap.diagnostics.run import Run

_CHECKS = (
    health.non_finite,
    health.stale_optimizer,
    health.replica_drift,
    health.grad_layout,
    gathers.detached_gather,
    underflow.underflow,
    clipping.clip_before_unscale,
    clipping.local_clip,
    updates.lost_updates,
    updates.stalled_average,
    updates.stalled_compute_weights,
    dtypes.low_precision_sum,
    dtypes.low_precision_loss,
    dtypes.low_precision_buffer,
    dtypes.low_precision_norm,
)


def diagnose(run: Run) -> list[Finding]:
    """The findings, most harmful first."""
    with np.errstate(all="ignore"):
        findings = [finding for check in _CHECKS if (finding := check(run))]
    return with_advice(sorted(findings, key=lambda finding: list(CODES).index(finding.code)), run)


def caveats(run: Run) -> list[str]:
    """What a reader should know of this run's report, short of a finding."""
    notes = []
    if overflows := health.scaled_overflows(run):
        notes.append(
            f"Scaled gradients overflowed in {len(overflows)} of {count(run.steps, 'step')}. That is how a "
            "dynamic loss scale finds its level, but those steps show nothing of the update."
        )
    notes += clipping.doubts(run)
    if share := updates.unclear_rounding(run):
        notes.append(
            f"{percent(share)} of updates changed no weight, and too few were due to for the doctor to tell "
            "whether rounding makes up for that. More --steps may show it."
        )
    if late := health.stepped_late(run):
        notes.append(
            f"The optimizer of {count(len(late), 'tensor')}, such as {next(iter(late))}, first stepped after "
            f"{count(max(late.values()), 'step')} of another. To have its updates checked, watch more --steps."
        )
    if split := run.split_by_hand():
        notes.append(
            f"{count(len(split), 'tensor')}, such as {split[0]}, differ between ranks in both values and "
            "gradients, and are taken to be sharded by hand. If they are copies, nothing synchronises them."
        )
    if rounded := dtypes.norms_with_rounded_weights(run):
        notes.append(
            f"Forward sees 16-bit copies of {count(len(rounded), 'norm weight')}. The masters are wider and "
            "no statistic was seen to be taken in 16 bits, so this costs little."
        )
    if run.steps and len(run.union("outputs")) < 2 < len(run.tensors):
        notes.append(
            "Nothing was seen inside the model's forward, as happens under torch.compile. "
            "To have that checked too, run again with TORCH_COMPILE_DISABLE=1."
        )
    return notes
