"""The numbers behind the plots, which templates/plots.html draws."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from precisionwrap.diagnostics.records import Array

_MOST_COLUMNS, _MOST_COLUMN_LABELS, _MOST_STEP_TICKS = 100, 12, 10


class Cell(NamedTuple):
    value: float
    is_beyond: bool

    @property
    def shade(self) -> float:
        """Seven decades, from float32's rounding to runs that have nothing in common."""
        height = float(np.clip(1 + math.log10(self.value or 1e-7) / 7, 0, 1))
        return round(0.06 + 0.94 * height**2, 2)


class HeatMap:
    """A row for each label, and a column for each step. In a long run, several steps share a column."""

    def __init__(
        self, labels: list[str], values: Array, beyond: Array, framed: tuple[int, int] | None
    ) -> None:
        """`values` and `beyond` are by row and step, and `framed` is a row and a step."""
        span = math.ceil(values.shape[1] / _MOST_COLUMNS)
        starts = range(0, values.shape[1], span)
        self.steps = [start + 1 for start in starts]  # each column's first, counted from 1
        self.labelled_columns = range(0, len(starts), math.ceil(len(starts) / _MOST_COLUMN_LABELS))
        self.framed = None if framed is None else (framed[0], framed[1] // span)
        self.rows: dict[str, list[Cell]] = {}
        for row, label in enumerate(labels):
            self.rows[label] = []
            for start in starts:
                shared = row, slice(start, start + span)
                self.rows[label].append(Cell(float(values[shared].max()), bool(beyond[shared].any())))


class Point(NamedTuple):
    step: int  # counted from 1
    value: float
    x: float
    y: float
    is_joined: bool  # to the point before it. A step without a finite value leaves a gap.


class LineChart:
    """A curve over the steps for each label, in pixels. It is false if there is no finite value to draw."""

    left, right, top, bottom = 64, 430, 22, 190

    def __init__(self, series: Mapping[str, Array]) -> None:
        self._series = series
        self._finite = [
            float(value) for values in series.values() for value in values if math.isfinite(value)
        ]
        self.steps = max(map(len, series.values()))
        least, most = min(self._finite, default=0), max(self._finite, default=0)
        margin = (most - least) * 0.05 or abs(most) * 0.05 or 1.0
        self._low, self._high = least - margin, most + margin

    def __bool__(self) -> bool:
        return bool(self._finite)

    @property
    def value_ticks(self) -> list[tuple[float, str]]:
        # Enough digits to tell the ticks apart, however close they lie.
        closeness = max(abs(self._low), abs(self._high)) / (self._high - self._low)
        digits = min(max(3, 2 + math.ceil(math.log10(closeness))), 7)
        least, most = min(self._finite), max(self._finite)
        values = np.linspace(least, most, 4 if least < most else 1)
        return [(self._y(value), f"{value:.{digits}g}") for value in values]

    @property
    def step_ticks(self) -> list[tuple[float, int]]:
        stride = math.ceil(self.steps / _MOST_STEP_TICKS)
        return [(self._x(index), index + 1) for index in range(0, self.steps, stride)]

    @property
    def curves(self) -> dict[str, list[Point]]:
        return {label: self._points(values) for label, values in self._series.items()}

    def _points(self, values: Array) -> list[Point]:
        points = []
        for index, value in enumerate(values):
            if math.isfinite(value):
                is_joined = index > 0 and math.isfinite(values[index - 1])
                points.append(Point(index + 1, float(value), self._x(index), self._y(value), is_joined))
        return points

    def _x(self, index: int) -> float:
        return round(self.left + 8 + (self.right - self.left - 16) * index / max(self.steps - 1, 1), 1)

    def _y(self, value: float) -> float:
        share = (float(value) - self._low) / (self._high - self._low)
        return round(self.bottom - (self.bottom - self.top) * share, 1)
