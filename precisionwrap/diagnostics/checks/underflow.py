"""Gradients that are too small for float16."""

from collections import Counter

import numpy as np

from precisionwrap.diagnostics.checks.finding import Finding
from precisionwrap.diagnostics.run import Run

_SMALLEST = 2.0**-24  # float16's smallest number, and its spacing up to 1e-4
_TOO_SMALL = 8 * _SMALLEST  # gradients of this size keep three bits, and one in twenty rounds to zero


def underflow(run: Run) -> Finding | None:
    steps: Counter[str] = Counter()
    smallest, scale = np.inf, max(record.loss_scale for record in run.records)
    for step in range(1, run.steps + 1):
        sizes = _sizes(run, step)
        # A few gradients may rightly be zero, as behind a gate that starts closed. All of them may not.
        all_vanish = not any(sizes.values()) and run.loss[step - 1] != 0
        small = {name: size for name, size in sizes.items() if 0 < size < _TOO_SMALL or all_vanish}
        # A loss scale cannot always fit the largest and the smallest gradients into the range at once.
        if small and (scale == 1 or len(small) > len(sizes) / 2):
            steps.update(small.keys())
            smallest = min(smallest, *small.values())
    if not (names := [name for name, count in steps.items() if count > run.steps / 2]):
        return None
    cause = "with no loss scale" if scale == 1 else f"under a loss scale of only {scale:.0f}"
    size = f"are as small as {smallest:.1g}" if smallest else "all vanish"
    message = (
        f"Gradients pass through float16 {cause}, and {size}. Its smallest number is {_SMALLEST:.1g}, so "
        "they round to zero or keep only a bit or two."
    )
    return Finding("underflow", message, names, {"size": float(smallest), "loss_scale": scale})


def _sizes(run: Run, step: int) -> dict[str, float]:
    """The size that each float16 gradient's non-zero elements had in backward, under any loss scale."""
    sizes: dict[str, float] = {}
    records = run.at(step)
    for record in records:
        for name, size in record.fp16_gradients.items():
            sizes[name] = max(size, sizes.get(name, 0.0))
    if len(sizes) > 1:
        return sizes
    # Compiled code hides what passes between modules, which leaves the gradients of its matrices.
    scale = max((record.loss_scale for record in records), default=1.0)
    for name, series in run.tensors.items():
        grad = series.grad[step - 1]
        if series.spec.compute == "float16" and len(series.spec.shape) > 1 and np.isfinite(grad).all():
            sizes[name] = float(np.sqrt(np.square(grad).sum() / max(np.count_nonzero(grad), 1))) * scale
    return sizes
