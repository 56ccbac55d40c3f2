"""All ranks' records, joined into one run of whole tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from precisionwrap.diagnostics import records
from precisionwrap.diagnostics.records import (
    Array,
    Entry,
    Failure,
    Framework,
    Idle,
    Record,
    Rounding,
    Sample,
    Spec,
)

_SERIES = ("before", "after", "grad", "moment")


class DoctorError(ValueError):
    """The doctor or `compare` cannot run. The message names the cause and a way out."""


@dataclass
class Series:
    """One whole tensor. Arrays have a row a step and a column a sample, with NaN for what was not seen."""

    spec: Spec
    before: Array
    after: Array
    grad: Array
    moment: Array
    grad_norm: Array
    lr: Array
    gap: Array  # at each step, the widest difference between two ranks' copies of an element
    starts_apart: bool = False
    grads_apart: bool = False
    optimizer: int = 0  # the number of the one that holds it
    rounding: Rounding | None = None
    seen: list[Sample] = field(default_factory=list)

    @property
    def held(self) -> bool:
        return bool(np.isfinite(self.lr).any())


class Run:
    def __init__(self, entries: Iterable[Entry]) -> None:
        entries = list(entries)
        self.failures = [entry for entry in entries if isinstance(entry, Failure)]
        self.idle = [entry for entry in entries if isinstance(entry, Idle)]
        self.records = sorted((e for e in entries if isinstance(e, Record)), key=lambda r: (r.step, r.rank))
        self.ranks = sorted({record.rank for record in self.records})
        self.world = max((record.world for record in self.records), default=1)
        self.steps = max((record.step for record in self.records if record.samples), default=0)
        self.setup = next((record.setup for record in self.records if record.setup), {})
        self.script = next((record.script for record in self.records if record.script), None)
        self.framework: Framework = self.records[0].framework if self.records else "loop"
        self.tensors: dict[str, Series] = {}
        with np.errstate(all="ignore"):
            self._join()
            norms = [series.grad_norm for series in self.tensors.values() if series.held]
            self.grad_norm: Array = np.sqrt(np.square(norms).sum(axis=0)) if norms else np.zeros(self.steps)
        self.loss: Array = np.array([self._loss(step) for step in range(1, self.steps + 1)])

    @classmethod
    def read(cls, folder: Path) -> "Run":
        """If a script trains in several processes of one rank, as a sweep does, the first to end counts."""
        logs: dict[str, Path] = {}
        for path in sorted(folder.glob("rank*.jsonl"), key=lambda path: path.stat().st_mtime):
            logs.setdefault(path.name.partition("-")[0], path)
        return cls(entry for path in logs.values() for entry in records.read(path))

    def at(self, step: int) -> list[Record]:
        return [record for record in self.records if record.step == step]

    def by_rank(self, step: int) -> list[list[Record]]:
        """Each rank's records of a step: one for each optimizer."""
        found = [[record for record in self.at(step) if record.rank == rank] for rank in self.ranks]
        return [own for own in found if own]

    def union(self, attribute: str) -> dict[str, Any]:
        return {key: value for record in self.records for key, value in getattr(record, attribute).items()}

    def split_by_hand(self) -> list[str]:
        """Plain tensors that ranks neither start alike nor train alike, in a model that has no wrapper."""
        if self.setup.get("backend") != "none":
            return []
        return [name for name, series in self.tensors.items() if series.starts_apart and series.grads_apart]

    def _loss(self, step: int) -> float:
        ranks = [[r.loss for r in own if r.loss is not None] for own in self.by_rank(step)]
        sums = [sum(losses) for losses in ranks if losses]
        return sum(sums) / len(sums) if sums else np.nan

    def _join(self) -> None:
        specs = {(record.rank, name): spec for record in self.records for name, spec in record.specs.items()}
        # Where one optimizer passed over a tensor and another holds it, the holder's sample counts.
        chosen: dict[tuple[str, int, int], tuple[Record, Sample]] = {}
        for record in self.records:
            for name, sample in record.samples.items():
                key = (name, record.step, record.rank)
                if key not in chosen or chosen[key][1].lr is None:
                    chosen[key] = record, sample

        counted = set()
        for (name, step, rank), (record, sample) in chosen.items():
            spec, row = specs[rank, name], step - 1
            if name not in self.tensors:
                self.tensors[name] = self._blank(spec)
            series = self.tensors[name]
            if spec.shape != series.spec.shape:  # split by hand, unevenly
                series.starts_apart = series.grads_apart = True
                continue
            series.spec.sharded |= spec.sharded
            series.seen.append(sample)
            gaps = {
                key: _fill(getattr(series, key)[row], spec.slots, getattr(sample, key)) for key in _SERIES
            }
            series.gap[row] = max(series.gap[row], gaps["before"], gaps["after"])
            series.starts_apart |= step == 1 and gaps["before"] > 0
            series.grads_apart |= step == 1 and gaps["grad"] > 0
            if sample.lr is not None:
                series.lr[row], series.optimizer, series.rounding = (
                    sample.lr,
                    record.optimizer,
                    sample.rounding,
                )
            # Each piece counts once, however many ranks hold it. An inf on any of them always counts.
            piece = (name, step, *spec.offset)
            if sample.grad is not None and (piece not in counted or not np.isfinite(sample.grad_norm)):
                series.grad_norm[row] = np.hypot(series.grad_norm[row], sample.grad_norm)
                counted.update([piece] if sample.grad_norm else [])

    def _blank(self, spec: Spec) -> Series:
        tables = {key: np.full((self.steps, spec.count), np.nan) for key in _SERIES}
        zeros, lr = np.zeros(self.steps), np.full(self.steps, np.nan)
        return Series(spec, grad_norm=zeros, lr=lr, gap=zeros.copy(), **tables)  # type: ignore[arg-type]


def _fill(row: Array, slots: list[int], values: Array | None) -> float:
    """Put a rank's samples where no earlier rank's are. Returns how far they are from those that were."""
    if values is None:
        return 0.0
    known = row[slots]
    row[slots] = np.where(np.isnan(known), values, known)
    gaps = np.abs(known - values)
    return float(gaps[np.isfinite(gaps)].max(initial=0.0))
