"""Whether two runs are the same, and if not, where they first part."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.distances import Distances, Pair
from precisionwrap.diagnostics.names import count, grouped, percent
from precisionwrap.diagnostics.run import DoctorError
from precisionwrap.diagnostics.trace import TensorTrace, Trace
from precisionwrap.errors import some

_WHERE = {
    "weight": "in {name}, which was changed before the step and not by the optimizer",
    "output": "in the size of the output of {name}",
    "gradient": "in the gradient of {name}",
    "update": "in the update of {name}, from gradients that agree",
}


@dataclass(frozen=True)
class Parting:
    step: int
    kind: str
    name: str
    distance: float
    allowed: float
    others: list[str]  # also beyond their allowance, in the same quantity at the same step

    def __str__(self) -> str:
        where = _WHERE[self.kind].format(name=self.name or "the model")
        if math.isinf(self.distance):
            return f"The runs part at step {self.step}: {where}, which is inf or NaN in only one of them."
        amounts = f"They differ by {percent(self.distance)}, where rounding explains {percent(self.allowed)}."
        return f"The runs part at step {self.step}: {where}. {amounts}"


@dataclass(frozen=True)
class Comparison:
    pair: Pair
    distances: list[Distances]
    unmatched: list[str]  # tensors that only one run trains, or that differ in shape
    other_weights: list[str]  # tensors that start from different values
    other_data: int | None  # the first step with different batches
    data_seen: bool
    parting: Parting | None

    @property
    def same(self) -> bool:
        return not (self.unmatched or self.other_weights or self.other_data or self.parting)

    @property
    def verdict(self) -> str:
        if self.parting:
            return str(self.parting)
        if not self.same:
            return "The runs did not have the same weights and data, though their gradients agree."
        steps = count(self.pair.steps, "step")
        return f"The runs are the same for {steps}, within what {self.pair.dtype} explains."

    def facts(self) -> list[tuple[str, str]]:
        """What was checked, each with its answer."""
        weights = f"different in {some(grouped(self.other_weights), 3)}" if self.other_weights else "the same"
        data = f"different from step {self.other_data}" if self.other_data else "the same"
        facts = [("Starting weights", weights), ("Data", data if self.data_seen else "not seen in both runs")]
        if self.unmatched:
            facts.append(("Not trained in both", some(grouped(self.unmatched), 3)))
        if self.parting and self.parting.others:
            facts.append(("Also apart at that step", some(grouped(self.parting.others), 3)))
        for label, own, other in (("A", self.pair.a, self.pair.b), ("B", self.pair.b, self.pair.a)):
            if codes := [code for code in own.findings if code not in other.findings]:
                facts.append((f"Found only in {label}", ", ".join(codes)))
        return facts

    def notes(self) -> list[str]:
        pair, notes = self.pair, []
        if pair.a.steps != pair.b.steps:
            notes.append(
                f"A has {count(pair.a.steps, 'step')} and B {pair.b.steps}. The rest is not compared."
            )
        if pair.factor[0] != 1:
            notes.append(
                f"All of B's gradients are {pair.factor[0]:.3g} times A's at step 1, as when one run sums "
                "what the other averages, or scales its loss by hand. That factor is left out."
            )
        typical = np.median(next(d.allowed for d in self.distances if d.kind == "gradient"), axis=0)
        if not self.parting and (typical > 1).any():
            notes.append(f"From step {np.argmax(typical > 1) + 1} on, rounding noise could hide a fault.")
        if self.parting and self.parting.kind == "update":
            notes.append(
                "An update that differs by itself points to clipping, the learning rate, the optimizer, "
                "or rounding in the stored weights."
            )
        if not self.same and any(trace.setup.get("deterministic") != "yes" for trace in (pair.a, pair.b)):
            notes.append("To rule out seeds and kernels, record both runs with --deterministic.")
        return notes


def compare(a: Trace, b: Trace) -> Comparison:
    with np.errstate(all="ignore"):
        if not any(name in b.tensors and b.tensors[name].shape == t.shape for name, t in a.tensors.items()):
            raise DoctorError(
                f"The runs share no tensor of one name and shape. A trains {some(a.tensors, 2) or 'none'}; "
                f"B trains {some(b.tensors, 2) or 'none'}. Compare two runs of one model."
            )
        pair = Pair(a, b)
        distances = pair.all_distances()
        batches = [_same_batch(*both) for both in zip(a.data, b.data, strict=False)]
        return Comparison(
            pair=pair,
            distances=distances,
            unmatched=[name for name in a.tensors | b.tensors if name not in pair.tensors],
            other_weights=[name for name, both in pair.tensors.items() if not _same_start(*both)],
            other_data=batches.index(False) + 1 if False in batches else None,
            data_seen=any(same is not None for same in batches),
            parting=_first_parting(distances, pair.steps),
        )


def _same_start(a: TensorTrace, b: TensorTrace) -> bool:
    """One run may have cast the weights, or dithered the bits that its compute dtype lacks."""
    first, second = a.before[0], b.before[0]
    slack = formats.spacing(np.fmax(abs(first), abs(second)), formats.coarsest(a.coarsest, b.coarsest))
    return not (abs(first - second) > slack).any()


def _same_batch(a: dict[str, list[Any]], b: dict[str, list[Any]]) -> bool | None:
    # One script may pass by keyword what the other passes by position.
    pairs = [(a[key], b[key]) for key in a if key in b] or list(zip(a.values(), b.values(), strict=False))
    return all(_same_input(*pair) for pair in pairs) if pairs else None


def _same_input(a: list[Any], b: list[Any]) -> bool:
    if len(a) != len(b) or len(a) == 1:
        return a == b
    # Other data would move a projection by about the root of the energy, and rounding by far less.
    return bool(np.allclose(a[1:], b[1:], rtol=0.01, atol=0.01 * math.sqrt(max(a[0], b[0]))))


def _first_parting(distances: list[Distances], steps: int) -> Parting | None:
    for step in range(steps):
        for table in distances:
            distance = table.distance[:, step]
            if not len(beyond := np.flatnonzero(distance > table.allowed[:, step])):
                continue
            # A fault flows on through forward, and back through backward: look for it upstream.
            worst = beyond[distance[beyond] >= 0.8 * distance[beyond].max()]
            row = beyond[0] if table.kind == "output" else worst[-1]
            others = [table.names[other] for other in beyond if other != row and table.names[other]]
            return Parting(
                step + 1, table.kind, table.names[row], distance[row], table.allowed[row, step], others
            )
    return None
