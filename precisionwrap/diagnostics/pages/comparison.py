"""What `compare` says of two runs."""

from pathlib import Path

import numpy as np

from precisionwrap.diagnostics.compare import Comparison
from precisionwrap.diagnostics.names import by_layer
from precisionwrap.diagnostics.pages import plots
from precisionwrap.diagnostics.pages.markup import Markup, document, notes_section, paragraph, table, tag

_SETUP = ("script", "backend", "ranks", "device", "torch", "optimizer", "deterministic")


def text(result: Comparison, page: Path) -> str:
    facts = [paragraph(answer, f"{label}: ") for label, answer in result.facts()]
    notes = [paragraph(note, "Note: ") for note in result.notes()]
    return "\n".join([*facts, paragraph(result.verdict), *notes, f"Report: {page}"])


def html(result: Comparison, folders: tuple[Path, Path]) -> str:
    a, b = result.pair.a, result.pair.b
    setup = [(key, a.setup.get(key, ""), b.setup.get(key, "")) for key in _SETUP]
    return document(
        f"Compare: {folders[0].name} and {folders[1].name}",
        tag("div", "precisionwrap compare", class_="faint"),
        tag("h1", "The runs are the same" if result.same else "The runs differ"),
        tag(
            "article",
            tag("p", result.verdict),
            table(result.facts()),
            class_="good" if result.same else "error",
        ),
        notes_section(result.notes()),
        _divergence(result),
        plots.curves({"A": (a.loss, a.grad_norm), "B": (b.loss, b.grad_norm)}),
        tag("h2", "The two runs"),
        table([("", tag("b", "A"), tag("b", "B")), ("folder", *(folder.name for folder in folders)), *setup]),
    )


def _divergence(result: Comparison) -> Markup:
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
    title = "Divergence by layer and step"
    caption = (
        "The largest relative difference in a layer's weights, gradients or updates: stronger is larger, "
        "from 1e-7 to 1. Red is more than rounding explains, and a frame marks where the runs first part."
    )
    by_row = (np.array([values[own].max(axis=0) for own in rows]) for values in (distance, beyond))
    return plots.figure(
        title, caption, plots.heat_map(title, list(layers), next(by_row), next(by_row), first)
    )
