"""Work that the optimizer does and the model never sees."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.checks.rounding import tally_of, verdicts
from precisionwrap.diagnostics.formats import HALVES
from precisionwrap.diagnostics.names import count, percent
from precisionwrap.diagnostics.run import Run, Series

_LOSING = 0.5  # the share of a 16-bit tensor's updates that must be lost
_LOSING_FLOAT32 = 0.9


def lost_counts(run: Run) -> dict[str, tuple[int, int]]:
    """For each tensor that is trained: how many sampled updates were lost, and how many there were."""
    counts = {}
    for name, verdict in verdicts(run).items():
        series = run.tensors[name]
        if (active := _active(run, series)).any():
            unchanged = int((active & (series.after == series.before)).sum())
            counts[name] = unchanged if verdict in ("drops", "drifts") else 0, int(active.sum())
    return counts


def losing_tensors(run: Run) -> dict[str, tuple[int, int]]:
    counts, judged = lost_counts(run), verdicts(run)
    # In any sound run some gradients are mere noise, so float32 tensors are judged with all the others.
    nearly_all_lost = bool(counts) and _share(counts.values()) >= _LOSING_FLOAT32
    return {
        name: pair
        for name, pair in counts.items()
        if (run.tensors[name].spec.stored in HALVES or nearly_all_lost)
        and (_share([pair]) >= _LOSING or judged[name] == "drifts")
    }


def lost_updates(run: Run) -> Finding | None:
    losing = losing_tensors(run)
    stuck = {name: pair for name, s in run.tensors.items() if (pair := _stuck_moments(run, s))}
    if not losing and not stuck:
        return None
    dtype = formats.coarsest(*(run.tensors[name].spec.stored for name in losing)) if losing else None
    sentences = []
    evidence: dict[str, Any] = {"dtype": dtype}
    if losing:
        evidence["unchanged"] = share = _share(losing.values())
        sentences.append(
            f"{percent(share)} of updates changed no weight, in {len(losing)} of "
            f"{count(len(run.tensors), 'tensor')}: {_why_lost(run, list(losing), dtype)}{_warm_up(run)}"
        )
    if stuck:
        evidence["stuck_moments"] = share = _share(stuck.values())
        sentences.append(
            f"Adam's second moment is held in 16 bits in {count(len(stuck), 'tensor')}, and "
            f"{percent(share)} of its values are stuck: they round back to themselves when they decay, or "
            "have underflowed to zero."
        )
    return Finding("lost-updates", " ".join(sentences), list(losing | stuck), evidence)


def _why_lost(run: Run, names: list[str], dtype: str | None) -> str:
    judged = verdicts(run)
    if any(judged[name] == "drifts" for name in names):
        why = f"rounding to {dtype} always goes one way, and moves the other weights by a whole spacing."
    else:
        why = f"they are under half the spacing of {dtype}, and are rounded away."
    if dtype in HALVES and any(run.tensors[name].rounding == "unbiased" for name in names):
        why += " The policy asks for unbiased rounding, but the weights did not move as far as was due."
    return why


def unclear_rounding(run: Run) -> float | None:
    """The share of updates that changed nothing, if it is high and the run is too small to say why."""
    unclear = [run.tensors[name] for name, verdict in verdicts(run).items() if verdict == "unclear"]
    measured = {series.optimizer for series in unclear if series.spec.stored in HALVES}
    tallies = [tally_of(run, optimizer) for optimizer in measured]
    share = max((tally.stuck / tally.updates for tally in tallies if tally.updates), default=0.0)
    return share if share >= _LOSING else None


def stalled_average(run: Run) -> Finding | None:
    seen = [average for record in run.records for average in record.averages]
    if not seen:
        return None
    moved, due, jumps, jumps_due, stuck, behind = (
        sum(getattr(average, key) for average in seen)
        for key in ("moved", "due", "jumps", "jumps_due", "stuck", "behind")
    )
    if jumps > max(jumps_due, 1) / 2:  # rounding makes up for the values that it leaves alone
        return None
    dtype = seen[0].dtype
    rates = [float(np.median([a.rate for a in r.averages])) for r in run.records if r.averages]
    message = f"A moving average of the weights is held in {dtype}"
    if moved <= due / 2:
        message += (
            f", and {percent(stuck / behind)} of its values that lag behind their weights did not move: a "
            "step towards them is under half the spacing, and is rounded away."
        )
    elif rates[-1] < 0.75 * rates[0]:
        message += (
            f". Its decay is still rising, from {1 - rates[0]:.2f} to {1 - rates[-1]:.2f}. At 0.999 a value "
            f"will move only once its weight is {percent(formats.epsilon(dtype) / 4 / 0.001)} or more away."
        )
    else:
        return None
    names = list(dict.fromkeys(average.name for average in seen))
    return Finding("stalled-average", message, names, {"dtype": dtype, "unchanged": stuck / behind})


def stalled_compute_weights(run: Run) -> Finding | None:
    copies = [s.spec.stored for s in run.tensors.values() if s.spec.stored in HALVES and not s.held]
    names, master, copy, room = [], [], [], []
    for name, series in run.tensors.items():
        # A master that the script keeps by hand is in no model. The model's own weights are its copies.
        dtype = series.spec.compute if series.spec.in_model or not copies else copies[0]
        first, last = series.before[0], series.after[-1]
        usable = np.isfinite(first) & np.isfinite(last) & (first != 0) & (first != last)
        first, last = first[usable], last[usable]
        if dtype not in HALVES or series.spec.stored in HALVES or len(np.unique(first)) < 4:
            continue
        # Masters that lie anywhere in their 16-bit cells cross over at the right rate, however rarely.
        if np.mean(formats.rounded(first, dtype) == first) > 0.9:
            names.append(name)
            master.append(np.abs(last - first))
            copy.append(np.abs(formats.rounded(last, dtype) - first))
            room.append(formats.spacing(first, dtype) / 2)
    if not names:
        return None
    moved, followed, to_go = map(np.concatenate, (master, copy, room))
    share, wait = float(followed.sum() / moved.sum()), float(np.median(to_go / moved)) * run.steps
    if share >= 0.5:
        return None
    message = (
        f"Forward saw only {percent(share)} of the distance that the master weights moved. They were "
        "loaded from 16-bit values, so each starts as far as it can be from rounding to another. At this "
        f"pace a typical one first does after {wait:,.0f} steps; a run many times that long is unharmed."
        + _warm_up(run)
    )
    return Finding("stalled-compute-weights", message, names, {"followed": share, "steps_to_move": wait})


def _active(run: Run, series: Series) -> NDArray[np.bool_]:
    """The samples that should have moved."""
    stepped = (np.isfinite(run.grad_norm) & (series.lr > 0))[:, None]
    return stepped & np.isfinite(series.grad) & (series.grad != 0) & np.isfinite(series.after)


def _stuck_moments(run: Run, series: Series) -> tuple[int, int] | None:
    sample = next((sample for sample in series.seen if sample.moment_dtype), None)
    if sample is None or sample.moment_dtype is None or sample.beta2 is None or series.rounding != "nearest":
        return None
    moments = series.moment[_active(run, series) & np.isfinite(series.moment)]
    stuck = int((formats.rounded(moments * sample.beta2, sample.moment_dtype) == moments).sum())
    return (stuck, len(moments)) if stuck > len(moments) / 2 else None


def _share(counts: Iterable[tuple[int, int]]) -> float:
    lost, total = map(sum, zip(*counts, strict=True))
    return float(lost / total)


def _warm_up(run: Run) -> str:
    rates = next(series.lr for series in run.tensors.values() if series.held)
    if len(rates) > 1 and rates[-1] > rates[-2]:
        return f" The learning rate was still rising, at {rates[-1]:.2g}, so expect less of this at its peak."
    return ""
