"""`trace.json`: what is kept of a run for `compare`. Every later release must open every earlier version."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.checks.updates import losing_tensors
from precisionwrap.diagnostics.records import SAMPLES, Array, Record, pack, unpack
from precisionwrap.diagnostics.run import DoctorError, Run, Series

FILE = "trace.json"
FORMAT = "precisionwrap-trace"
VERSION = 1


@dataclass
class TensorTrace:
    """Samples have a row a step."""

    shape: list[int]
    stored: str
    coarsest: str  # of the dtypes in which it is stored, computed with and summed
    loses_updates: bool
    before: Array
    after: Array
    grad: Array
    grad_norm: Array


@dataclass
class Trace:
    setup: dict[str, str]
    findings: list[str]
    loss: Array
    grad_norm: Array
    data: list[dict[str, list[Any]]]  # for each step, a fingerprint of each input
    outputs: dict[str, Array]  # for each module in the order of forward, rows of (root mean square, count)
    tensors: dict[str, TensorTrace]

    @property
    def steps(self) -> int:
        return len(self.loss)


def trace_of(run: Run, findings: list[str], **setup: str) -> Trace:
    losing = losing_tensors(run)
    steps = [_distinct(run.by_rank(step)) for step in range(1, run.steps + 1)]
    return Trace(
        setup={**setup, "ranks": str(run.world), **run.setup},
        findings=findings,
        loss=run.loss,
        grad_norm=run.grad_norm,
        data=[_summed([record.data for record in records]) for records in steps],
        outputs=_outputs([_summed([record.outputs for record in records]) for records in steps]),
        tensors={name: _tensor(s, name in losing) for name, s in run.tensors.items() if s.spec.in_model},
    )


def save(trace: Trace, folder: Path) -> None:
    tensors = {}
    for name, tensor in trace.tensors.items():
        # A step nearly always begins with the weights that the last one left, so only exceptions are kept.
        before = {
            str(index + 1): row
            for index, row in enumerate(tensor.before)
            if index == 0 or not np.array_equal(row, tensor.after[index - 1], equal_nan=True)
        }
        tensors[name] = {**vars(tensor), "before": before}
    content = {"format": FORMAT, "version": VERSION, **vars(trace), "tensors": tensors}
    (folder / FILE).write_text(json.dumps(content, default=pack), encoding="ascii")


def load(folder: Path) -> Trace:
    path = folder if folder.is_file() else folder / FILE
    if not path.is_file():
        raise DoctorError(f"{folder} holds no {FILE}. Give compare two folders that `doctor --out` wrote.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if content["version"] <= VERSION:
            return _parse(content)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DoctorError(
            f"{path} is damaged, or is not a trace ({error!r}). Run the doctor again."
        ) from None
    raise DoctorError(
        f"{path} has version {content['version']}, and this release reads up to {VERSION}. "
        "Upgrade precisionwrap."
    )


def _parse(content: dict[str, Any]) -> Trace:
    loss = unpack(content["loss"])
    steps, tensors = len(loss), {}
    for name, entry in content["tensors"].items():
        shape = [int(size) for size in entry["shape"]]
        start = unpack(entry["before"]["1"])
        if min(shape, default=1) < 1 or len(start) != min(math.prod(shape), SAMPLES):
            raise ValueError(f"{name} has the wrong number of samples")
        after, grad = (unpack(entry[key]).reshape(steps, len(start)) for key in ("after", "grad"))
        before = np.vstack([start, after[:-1]])
        for step, values in entry["before"].items():
            before[int(step) - 1] = unpack(values)
        dtypes = formats.coarsest(entry["stored"]), formats.coarsest(entry["coarsest"])  # known, or an error
        norms = unpack(entry["grad_norm"]).reshape(steps)
        tensors[name] = TensorTrace(shape, *dtypes, bool(entry["loses_updates"]), before, after, grad, norms)
    setup = {key: str(value) for key, value in content["setup"].items()}
    formats.coarsest(setup["matmul"], setup["moments"])
    return Trace(
        setup=setup,
        findings=[str(code) for code in content["findings"]],
        loss=loss,
        grad_norm=unpack(content["grad_norm"]).reshape(steps),
        data=[{k: [float(n) for n in v] for k, v in content["data"][row].items()} for row in range(steps)],
        outputs={name: unpack(text).reshape(steps, 2) for name, text in content["outputs"].items()},
        tensors=tensors,
    )


def _distinct(ranks: list[list[Record]]) -> list[Record]:
    """One batch given to every rank is the same step as that batch on one."""
    batches = [[record.data for record in own] for own in ranks]
    alike = any(batches[0]) and all(batch == batches[0] for batch in batches)
    return [record for own in (ranks[:1] if alike else ranks) for record in own]


def _summed(tables: list[dict[str, Any]]) -> dict[str, list[Any]]:
    total: dict[str, list[Any]] = {}
    for table in tables:
        for key, numbers in table.items():
            total[key] = [a + b for a, b in zip(total.get(key, [0] * len(numbers)), numbers, strict=False)]
    return total


def _outputs(steps: list[dict[str, list[Any]]]) -> dict[str, Array]:
    names = dict.fromkeys(name for step in steps for name in step)
    sums = {name: [step.get(name, (0.0, 0)) for step in steps] for name in names}
    return {name: np.array([(math.sqrt(s / max(n, 1)), n) for s, n in rows]) for name, rows in sums.items()}


def _tensor(series: Series, loses_updates: bool) -> TensorTrace:
    spec = series.spec
    # Where no optimizer steps a tensor, the next step shows what became of it.
    following = np.vstack([series.before[1:], series.before[-1:]])
    after = np.where(np.isfinite(series.lr)[:, None], series.after, following)
    coarsest = formats.coarsest(spec.stored, spec.compute, spec.reduce or spec.stored)
    return TensorTrace(
        spec.shape, spec.stored, coarsest, loses_updates, series.before, after, series.grad, series.grad_norm
    )
