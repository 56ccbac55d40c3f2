"""Work that the optimizer does and the model never sees."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.formats import HALVES
from precisionwrap.diagnostics.names import count, percent
from precisionwrap.diagnostics.run import Run, Series


def lost_counts(run: Run) -> dict[str, tuple[int, int]]:
    """For each tensor that is trained: how many sampled updates were lost, and how many there were."""
    unknown = [s for s in run.tensors.values() if s.spec.stored in HALVES and not s.known_optimizer]
    unknown_drops = _drops_small_updates(run, unknown)
    counts = {}
    for name, series in run.tensors.items():
        active = _active(run, series)
        drops = series.known_optimizer or (unknown_drops and series.spec.stored in HALVES)
        drops = drops and not series.spec.unbiased and series.spec.stored != "float64"
        if active.any():
            counts[name] = int((active & (series.after == series.before)).sum()) * drops, int(active.sum())
    return counts


def losing_tensors(run: Run) -> dict[str, tuple[int, int]]:
    counts = lost_counts(run)
    # In any sound float32 run some gradients are mere noise, so its tensors are judged together.
    wide = {name: pair for name, pair in counts.items() if run.tensors[name].spec.stored not in HALVES}
    if wide and _share(wide.values()) < 0.9:
        counts = {name: pair for name, pair in counts.items() if name not in wide}
    return {name: pair for name, pair in counts.items() if _share([pair]) >= 0.5}


def lost_updates(run: Run) -> Finding | None:
    losing, sentences, evidence = losing_tensors(run), [], {}
    if losing:
        evidence["unchanged"] = share = _share(losing.values())
        dtype = formats.coarsest(*(run.tensors[name].spec.stored for name in losing))
        sentences.append(
            f"{percent(share)} of updates changed no weight, in {len(losing)} of "
            f"{count(len(run.tensors), 'tensor')}: they are under half the spacing of {dtype}, and are "
            f"rounded away.{_warm_up(run)}"
        )
    stuck = {name: pair for name, s in run.tensors.items() if (pair := _stuck_moments(run, s))}
    if stuck:
        evidence["stuck_moments"] = share = _share(stuck.values())
        sentences.append(
            f"Adam's second moment is held in 16 bits in {count(len(stuck), 'tensor')}, and "
            f"{percent(share)} of its values are stuck: they round back to themselves when they decay, or "
            "have underflowed to zero."
        )
    return Finding("lost-updates", " ".join(sentences), list(losing | stuck), evidence) if sentences else None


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


def _drops_small_updates(run: Run, tensors: list[Series]) -> bool:
    """Whether an optimizer of unknown make rounds to nearest.

    Stochastic rounding and Kahan sums leave most weights unchanged too. But they sometimes move one by a
    whole spacing for an update far smaller than that, which rounding to nearest never does.
    """
    due = jumps = 0.0
    for series in tensors:
        size = np.abs(series.intended) / formats.spacing(series.before, series.spec.stored)
        small = _active(run, series) & (size < 0.2)
        due += size[small].sum()
        jumps += (series.after != series.before)[small].sum()
    return due >= 10 and jumps <= due / 50


def _stuck_moments(run: Run, series: Series) -> tuple[int, int] | None:
    sample = next((sample for sample in series.seen if sample.moment_dtype), None)
    if sample is None or sample.moment_dtype is None or sample.beta2 is None or not series.known_optimizer:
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
