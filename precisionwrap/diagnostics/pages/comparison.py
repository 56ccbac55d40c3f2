"""What `compare` says of two runs."""

from pathlib import Path

import numpy as np

from precisionwrap.diagnostics.compare import Comparison
from precisionwrap.diagnostics.names import by_layer
from precisionwrap.diagnostics.pages import plots
from precisionwrap.diagnostics.pages.render import render
from precisionwrap.diagnostics.pages.terminal import paragraph

_SETUP = ("script", "backend", "ranks", "device", "torch", "optimizer", "deterministic")


def text(result: Comparison, page: Path) -> str:
    facts = [paragraph(answer, f"{label}: ") for label, answer in result.facts()]
    notes = [paragraph(note, "Note: ") for note in result.notes()]
    return "\n".join([*facts, paragraph(result.verdict), *notes, f"Report: {page}"])


def html(result: Comparison, folders: tuple[Path, Path]) -> str:
    a, b = result.pair.a, result.pair.b
    return render(
        "comparison.html",
        result=result,
        folders=folders,
        notes=result.notes(),
        divergence=_divergence(result),
        loss=plots.LineChart({"A": a.loss, "B": b.loss}),
        grad_norm=plots.LineChart({"A": a.grad_norm, "B": b.grad_norm}),
        setup=[(key, a.setup.get(key, ""), b.setup.get(key, "")) for key in _SETUP],
    )


def _divergence(result: Comparison) -> plots.HeatMap:
    tables = [distances for distances in result.distances if distances.kind != "output"]
    names = tables[0].names
    distance = np.max([distances.distance for distances in tables], axis=0)
    beyond = np.max([distances.distance > distances.allowed for distances in tables], axis=0)
    layers, index = by_layer(names), {name: row for row, name in enumerate(names)}
    rows = [[index[name] for name in members] for members in layers.values()]

    first = None
    if parting := result.parting:
        for row, members in enumerate(layers.values()):
            if first is None and any(f"{name}.".startswith(f"{parting.name}.") for name in members):
                first = row, parting.step - 1
    largest = np.array([distance[own].max(axis=0) for own in rows])
    any_beyond = np.array([beyond[own].any(axis=0) for own in rows])
    return plots.HeatMap(list(layers), largest, any_beyond, first)
