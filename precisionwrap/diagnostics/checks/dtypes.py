"""Sixteen bits where they do harm: in sums of gradients, in the loss, in buffers and in norm layers."""

from collections.abc import Iterable

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.checks.rounding import verdicts
from precisionwrap.diagnostics.formats import HALVES
from precisionwrap.diagnostics.names import count
from precisionwrap.diagnostics.run import Run


def low_precision_sum(run: Run) -> Finding | None:
    over_ranks, over_batches = run.union("sums") if run.world > 1 else {}, {}
    batches = max((record.backwards for record in run.records), default=0)
    for name, series in run.tensors.items():
        held_in = [sample.summed_in for sample in series.seen if sample.summed_in is not None]
        if not held_in:
            continue
        # Without a wrapper, the script's own all-reduce decides, and that was watched.
        default = series.spec.stored if run.setup.get("backend") != "none" else None
        if run.world > 1 and (reduce := series.spec.reduce or default) in HALVES:
            over_ranks[name] = reduce
        if batches > 1 and (dtype := formats.coarsest(*held_in)) in HALVES:
            over_batches[name] = dtype
    sums = [(f"{run.world} ranks", over_ranks), (f"{batches} micro-batches", over_batches)]
    parts = [f"over {what} in {formats.coarsest(*found.values())}" for what, found in sums if found]
    if not parts:
        return None
    found = over_ranks | over_batches
    message = (
        f"Gradients are summed {', and '.join(parts)}. Each addition rounds, and a term under "
        f"{_half_step(found.values())} of the sum so far can vanish."
    )
    evidence = {
        "ranks": run.world if over_ranks else None,
        "micro_batches": batches if over_batches else None,
    }
    return Finding("low-precision-sum", message, list(found), evidence)


def low_precision_loss(run: Run) -> Finding | None:
    parts = run.union("half_loss")
    # Autocast itself leaves some softmaxes in 16 bits, and widens the loss after them.
    if not parts or ("value" not in parts and any(record.autocast for record in run.records)):
        return None
    sentences = []
    if dtype := parts.get("softmax"):
        sentences.append(
            f"The loss's softmax is taken in {dtype}, so each log-probability is off by up to "
            f"{_half_step([dtype])} of itself, and the gradient is computed from those."
        )
    if dtype := parts.get("value"):
        sentences.append(
            f"The loss's value is rounded to {dtype}, by up to {_half_step([dtype])} of itself. That hides "
            "smaller gains, and its backward starts in 16 bits too."
        )
    evidence = {"value": parts.get("value"), "softmax": parts.get("softmax")}
    return Finding("low-precision-loss", " ".join(sentences), [], evidence)


def low_precision_buffer(run: Run) -> Finding | None:
    if not (buffers := run.union("buffers")):
        return None
    dtype = formats.coarsest(*buffers.values())
    message = (
        f"The model holds {count(len(buffers), 'buffer')} in {dtype}, which rounds by up to "
        f"{_half_step([dtype])} of a value. Running statistics stop following smaller changes, and a rotary "
        "angle is off by that share of itself."
    )
    return Finding("low-precision-buffer", message, list(buffers), {"dtype": dtype})


def low_precision_norm(run: Run) -> Finding | None:
    statistics = run.union("statistics")
    stored = {}
    for name, verdict in verdicts(run).items():
        series = run.tensors[name]
        # Where the weights show nothing, a policy's word is taken.
        unbiased = verdict == "keeps" or (verdict == "unclear" and series.rounding == "unbiased")
        if series.spec.norm_layer and series.spec.stored in HALVES and not unbiased:
            stored[name] = series.spec.stored
    sentences = []
    if statistics:
        sentences.append(
            f"A mean or variance is taken in {formats.coarsest(*statistics.values())} in "
            f"{count(len(statistics), 'norm layer')}, so an error of up to {_half_step(statistics.values())} "
            "scales all that passes through."
        )
    if stored:
        sentences.append(
            f"The model stores {count(len(stored), 'norm weight')} in {formats.coarsest(*stored.values())}. "
            f"A gain of 1 cannot grow by a step under {_half_step(stored.values())}."
        )
    if not sentences:
        return None
    evidence = {"statistics": len(statistics), "weights": len(stored)}
    return Finding("low-precision-norm", " ".join(sentences), [*statistics, *stored], evidence)


def norms_with_rounded_weights(run: Run) -> list[str]:
    """FSDP's usual mixed precision: too common and too mild to be a finding."""
    if run.union("statistics"):
        return []
    specs = {name: series.spec for name, series in run.tensors.items() if series.spec.norm_layer}
    return [name for name, spec in specs.items() if spec.compute in HALVES and spec.stored not in HALVES]


def _half_step(dtypes: Iterable[str]) -> str:
    return f"1/{2 / formats.epsilon(formats.coarsest(*dtypes)):.0f}"
