"""Plots as inline SVG. Hovering over a mark shows its value."""

import math
from collections.abc import Mapping

import numpy as np

from precisionwrap.diagnostics.names import percent
from precisionwrap.diagnostics.pages.markup import Markup, tag
from precisionwrap.diagnostics.records import Array

_WIDTH, _LABELS, _ROW = 920, 270, 20
_MOST_COLUMNS = 100


def figure(title: str, caption: str, plot: Markup) -> Markup:
    return tag("figure", tag("figcaption", tag("h2", title), tag("p", caption)), plot)


def curves(runs: Mapping[str, tuple[Array, Array]]) -> Markup:
    """Loss and gradient norm side by side, from each run's label and its two series."""
    losses, norms = ({label: pair[index] for label, pair in runs.items()} for index in (0, 1))
    return tag(
        "div",
        figure("Loss", "As passed to backward, averaged over ranks.", _lines("Loss", losses)),
        figure(
            "Gradient norm", "Over all ranks, unscaled, and before clipping.", _lines("Gradient norm", norms)
        ),
        class_="pair",
    )


def bars(title: str, shares: Mapping[str, float]) -> Markup:
    marks, width = [], _WIDTH - _LABELS - 50
    for row, (label, share) in enumerate(shares.items()):
        box = {"x": _LABELS, "y": row * _ROW + 3, "height": _ROW - 6}
        marks += [
            _row_label(label, row),
            tag("rect", width=width, class_="track", **box),
            tag(
                "rect", width=round(width * share, 1), class_="heat beyond" if share >= 0.5 else "heat", **box
            ),
            tag("text", percent(share), x=_WIDTH, y=row * _ROW + 14, text_anchor="end"),
        ]
    return _svg(title, _WIDTH, len(shares) * _ROW, marks)


def heat_map(
    title: str, labels: list[str], distance: Array, beyond: Array, first: tuple[int, int] | None
) -> Markup:
    """A row a label and a column a step. `first` is the row and column to frame."""
    span = -(-distance.shape[1] // _MOST_COLUMNS)  # the steps that share a column
    starts = range(0, distance.shape[1], span)
    width, marks = (_WIDTH - _LABELS - 2) / len(starts), []

    def box(row: int, step: int) -> dict[str, float]:
        x = round(_LABELS + step // span * width, 1)
        return {"x": x, "y": row * _ROW + 1, "width": round(width - 2, 1), "height": _ROW - 2}

    for row, label in enumerate(labels):
        marks.append(_row_label(label, row))
        for step in starts:
            value, over = distance[row, step : step + span].max(), beyond[row, step : step + span].any()
            # Seven decades, from float32's rounding to runs that have nothing in common.
            shade = 0.06 + 0.94 * float(np.clip(1 + math.log10(value or 1e-7) / 7, 0, 1)) ** 2
            hint = tag("title", f"{label}, step {step + 1}: {value:.2g}")
            kind = "heat beyond" if over else "heat"
            marks.append(tag("rect", hint, class_=kind, fill_opacity=round(shade, 2), **box(row, step)))
    if first is not None:
        marks.append(tag("rect", class_="first", **box(*first)))
    for step in starts[:: -(-len(starts) // 12)]:
        x = box(0, step)["x"] + width / 2
        marks.append(tag("text", step + 1, x=round(x, 1), y=len(labels) * _ROW + 16, text_anchor="middle"))
    marks.append(_row_label("step", len(labels)))
    return _svg(title, _WIDTH, (len(labels) + 1) * _ROW + 4, marks)


def _lines(title: str, series: Mapping[str, Array]) -> Markup:
    finite = [float(value) for values in series.values() for value in values if math.isfinite(value)]
    if not finite:
        return tag("p", "No finite value was seen.", class_="faint")
    left, right, top, bottom = 64, 430, 22, 190
    margin = (max(finite) - min(finite)) * 0.05 or abs(finite[0]) * 0.05 or 1.0
    low, high, steps = min(finite) - margin, max(finite) + margin, max(map(len, series.values()))
    digits = min(max(3, 2 + math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)))), 7)

    def x(step: int) -> float:
        return round(left + 8 + (right - left - 16) * step / max(steps - 1, 1), 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - top) * (value - low) / (high - low), 1)

    marks = []
    for value in np.linspace(min(finite), max(finite), 4 if len(set(finite)) > 1 else 1):
        marks.append(tag("line", x1=left, x2=right, y1=y(value), y2=y(value), class_="rule"))
        marks.append(tag("text", f"{value:.{digits}g}", x=left - 6, y=y(value) + 4, text_anchor="end"))
    for step in range(0, steps, -(-steps // 10)):
        marks.append(tag("text", step + 1, x=x(step), y=bottom + 18, text_anchor="middle"))
    marks.append(tag("text", "step", x=left - 12, y=bottom + 18, text_anchor="end"))
    for index, (label, values) in enumerate(series.items()):
        path, dots, pen = "", [tag("text", label, x=right - 40 + 24 * index, y=12)], "M"
        for step, value in enumerate(values):
            if math.isfinite(value):
                path += f"{pen}{x(step)} {y(value)}"
                hint = tag("title", f"{label} step {step + 1}: {value:.6g}".strip())
                dots.append(tag("circle", hint, cx=x(step), cy=y(value), r=2.5 if steps <= 50 else 1))
            pen = "L" if math.isfinite(value) else "M"  # a step without a value leaves a gap
        marks.append(tag("g", tag("path", d=path), *dots, class_=f"series-{'ab'[index]}"))
    return _svg(title, right + 10, bottom + 26, marks)


def _row_label(label: str, row: int) -> Markup:
    short = label if len(label) <= 38 else "…" + label[-37:]
    return tag("text", short, tag("title", label), x=_LABELS - 10, y=row * _ROW + 14, text_anchor="end")


def _svg(title: str, width: int, height: int, marks: list[Markup]) -> Markup:
    return tag("svg", *marks, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
