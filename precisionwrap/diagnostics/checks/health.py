"""Faults that are not about rounding: NaNs, weights left behind, ranks that part, gradients cut off."""

import math

import numpy as np

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.formats import HALVES
from precisionwrap.diagnostics.names import count
from precisionwrap.diagnostics.records import Origin
from precisionwrap.diagnostics.rendezvous import OVERTIME
from precisionwrap.diagnostics.run import Run, Series

_PLACES = {
    "input": "the batch given to the model",
    "forward": "the forward of {name} ({kind})",
    "loss": "the loss, which is computed from finite outputs of the model",
    "backward": "the backward of {name} ({kind}), after a finite forward",
}
# From torch's first scale of 65536, this many halvings bring any sound model into range.
_TOO_MANY_OVERFLOWS = 10


def scaled_overflows(run: Run) -> list[int]:
    """The steps with a finite loss whose gradients overflowed under a loss scale."""
    return [
        step
        for step in range(1, run.steps + 1)
        if not math.isfinite(run.grad_norm[step - 1])
        and all(r.loss_scale > 1 and math.isfinite(r.loss or 0.0) for r in run.at(step))
    ]


def non_finite(run: Run) -> Finding | None:
    excused = scaled_overflows(run)
    if len(excused) == run.steps >= _TOO_MANY_OVERFLOWS:
        excused = []
    for step in sorted({record.step for record in run.records} - set(excused)):
        records, row = run.at(step), step - 1
        tensors = run.tensors.items() if step <= run.steps else ()
        bad_grads = [name for name, series in tensors if not math.isfinite(series.grad_norm[row])]
        unfinished = any(not record.samples for record in records)
        if bad_grads or unfinished or any(not math.isfinite(record.loss or 0.0) for record in records):
            # A reduction spreads one rank's NaN to the others' backward, so the earliest phase is the source.
            origins = [(record.origin, record.rank) for record in records if record.origin is not None]
            if origins:
                origin, rank = min(origins, key=lambda pair: list(_PLACES).index(pair[0].phase))
                return _found_at(origin, step, rank, run)
            if bad_grads or not unfinished:
                place = "the gradients of these weights" if bad_grads else "the loss"
                message = f"The first inf or NaN appears at step {step}, in {place}."
                return Finding("non-finite", message, bad_grads, {"step": step})
        if broken := [name for name, series in tensors if _broken_by_update(series, row)]:
            message = (
                f"At step {step} the optimizer turns finite weights and gradients into inf or NaN. "
                "Adam does so in float16, where its eps and small second moments round to zero."
            )
            return Finding("non-finite", message, broken, {"step": step, "phase": "update"})
    return None


def _found_at(origin: Origin, step: int, rank: int, run: Run) -> Finding:
    where = _PLACES[origin.phase].format(name=origin.name, kind=origin.kind)
    on_rank = f" on rank {rank}" if run.world > 1 else ""
    message = f"The first inf or NaN appears at step {step}{on_rank}, in {where}."
    evidence = {"step": step, "rank": rank, "phase": origin.phase}
    return Finding("non-finite", message, [origin.name] if origin.name else [], evidence)


def _broken_by_update(series: Series, row: int) -> bool:
    stepped = np.isfinite(series.lr[row]) & np.isfinite(series.before[row]) & np.isfinite(series.grad[row])
    return bool((stepped & ~np.isfinite(series.after[row])).any())


def stepped_late(run: Run) -> dict[str, int]:
    """The tensors whose optimizer first stepped after the watched steps, and when."""
    return {name: idle.first_step for idle in run.idle if idle.first_step for name in idle.tensors}


def stale_optimizer(run: Run) -> Finding | None:
    late = stepped_late(run)
    has_masters = any(not series.spec.in_model for series in run.tensors.values())
    stale = [
        name
        for name, series in run.tensors.items()
        if not series.held
        and name not in late
        and series.grad_norm.any()
        and not (np.abs(np.diff(series.before, axis=0)) > 0).any()
        # A 16-bit copy of a master that the script keeps by hand may rightly stand still.
        and not (has_masters and series.spec.stored in HALVES)
    ]
    if not stale:
        return None
    message = (
        f"{len(stale)} of {count(len(run.tensors), 'trainable tensor')} get gradients, but no optimizer "
        f"steps them, and they did not move in {count(run.steps, 'step')}."
    )
    if any(set(idle.tensors) & set(stale) for idle in run.idle):
        message += f" One holds them, but did not step before the script ended or took {OVERTIME} more steps."
    if orphans := max(record.orphans for record in run.records):
        message += f" The optimizer holds {count(orphans, 'tensor')} that the model no longer uses."
    return Finding("stale-optimizer", message, stale, {"stale": len(stale), "orphans": orphans})


def replica_drift(run: Run) -> Finding | None:
    by_hand = bool(run.split_by_hand())
    apart = {
        name: series
        for name, series in run.tensors.items()
        if series.gap.any()
        and not series.spec.per_rank
        # Shards of a bias all start as zeros, so beside other shards only varied values prove a copy.
        and not (by_hand and series.grads_apart and (series.starts_apart or np.ptp(series.before[0]) == 0))
    }
    if not apart:
        return None
    step = min(int(np.flatnonzero(series.gap)[0]) for series in apart.values()) + 1
    gap = max(float(series.gap.max()) for series in apart.values())
    if any(series.starts_apart for series in apart.values()):
        cause = "They differ before the first step."
    elif any(series.grads_apart for series in apart.values()):
        cause = "They start equal, but their gradients are not averaged."
    else:
        cause = f"They start equal, and part at step {step}."
    message = f"Ranks differ by up to {gap:.2g} in {count(len(apart), 'replicated tensor')}. {cause}"
    return Finding("replica-drift", message, list(apart), {"step": step, "gap": gap})


def grad_layout(run: Run) -> Finding | None:
    odd = {name: s.strides for name, series in run.tensors.items() for s in series.seen if s.strides}
    if not odd:
        return None
    name, (weight, grad) = next(iter(odd.items()))
    message = (
        f"Gradient and weight are laid out differently in {count(len(odd), 'tensor')}: {name} has strides "
        f"{tuple(weight)}, and its gradient {tuple(grad)}. That costs copies and the fused optimizer "
        "kernels. It is a note on speed, and does not explain a worse loss."
    )
    return Finding("grad-layout", message, list(odd), {"weight_strides": weight, "grad_strides": grad})
