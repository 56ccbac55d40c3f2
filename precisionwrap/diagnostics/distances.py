"""How far apart two runs are in each quantity at each step, and how far rounding alone could take them.

No formula bounds a network's rounding error usefully, and it grows from step to step. So the first step gets
a generous allowance from the dtypes, and each later one is held to the noise that the pair has shown so far.
"""

import math
from dataclasses import dataclass

import numpy as np

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.records import Array
from precisionwrap.diagnostics.trace import TensorTrace, Trace

_GROWTH = 4.0  # how much noise may grow in one step
_OUTLIER = 10.0  # how far above a step's typical tensor another may be


@dataclass
class Distances:
    """Relative distances, with a row a name and a column a step. 0 is equal, and about 1 unrelated."""

    kind: str
    names: list[str]
    distance: Array
    allowed: Array

    @property
    def excess(self) -> Array:
        return self.distance / self.allowed


class Pair:
    """Two runs, cut down to the tensors and steps that both have."""

    def __init__(self, a: Trace, b: Trace) -> None:
        self.a, self.b, self.steps = a, b, min(a.steps, b.steps)
        self.tensors = {
            name: (self._cut(tensor), self._cut(b.tensors[name]))
            for name, tensor in a.tensors.items()
            if name in b.tensors and tensor.shape == b.tensors[name].shape
        }
        dtypes = [tensor.coarsest for pair in self.tensors.values() for tensor in pair]
        self.dtype = formats.coarsest(*dtypes, a.setup["matmul"], b.setup["matmul"])
        self.eps = formats.epsilon(self.dtype)
        # Two runs that both overflow at a step agree on it, whatever their gradients hold.
        self.overflowed = ~np.isfinite(a.grad_norm[: self.steps]) & ~np.isfinite(b.grad_norm[: self.steps])
        # A unit's ReLU flips with a chance near eps, which changes a gradient by about the root of that.
        self.loose = math.sqrt(self.eps)
        self.factor = self._common_factor()

    def all_distances(self) -> list[Distances]:
        """In the order in which a step brings them about."""
        gradients = self._gradients()
        return [self._weights(), self._outputs(gradients), gradients, self._updates()]

    def _cut(self, tensor: TensorTrace) -> TensorTrace:
        arrays = {k: v[: self.steps] for k, v in vars(tensor).items() if isinstance(v, np.ndarray)}
        return TensorTrace(**{**vars(tensor), **arrays})

    def _common_factor(self) -> Array:
        """B's gradients over A's, if one factor, such as a loss scale, relates them all from the start."""
        ratios = np.array([b.grad_norm / a.grad_norm for a, b in self.tensors.values()]).reshape(
            -1, self.steps
        )
        ratios = np.ma.masked_invalid(np.where(ratios == 0, np.nan, ratios))
        typical, first = np.ma.median(ratios, axis=0).filled(1.0), ratios[:, 0].compressed()
        uniform = len(first) > 2 and np.mean(np.abs(first / typical[0] - 1) < 2 * self.loose) >= 0.8
        return typical if uniform and abs(math.log(typical[0])) > 5 * self.loose else np.ones(self.steps)

    def _weights(self) -> Distances:
        """Changes that were made between two steps, and so not by the optimizer."""
        distance, allowed = [], []
        for a, b in self.tensors.values():
            jump_a, jump_b = (t.before - np.vstack([t.before[:1], t.after[:-1]]) for t in (a, b))
            size = np.maximum(_norm(a.before), _norm(b.before))
            distance.append(_over(_norm(jump_a - jump_b), size))
            shared = _over(np.minimum(_norm(jump_a), _norm(jump_b)), size)
            allowed.append(np.maximum(shared, 4 * formats.epsilon(formats.coarsest(a.stored, b.stored))))
        return Distances("weight", list(self.tensors), np.array(distance), np.array(allowed))

    def _outputs(self, gradients: Distances) -> Distances:
        names, rows = [], []
        for name in self.a.outputs:
            if name in self.b.outputs:
                (a, count_a), (b, count_b) = (t.outputs[name][: self.steps].T for t in (self.a, self.b))
                distance = np.where(
                    np.isfinite(a) == np.isfinite(b), _over(abs(a - b), np.maximum(a, b)), np.inf
                )
                # Wrappers cast and copy some outputs, so the two runs may not have measured the same ones.
                rows.append(np.where(count_a == count_b, distance, 0.0))
                names.append(name)
        distance = np.array(rows).reshape(-1, self.steps)
        drift = np.maximum.accumulate(np.r_[0.0, np.median(gradients.distance, axis=0)[:-1]])
        allowed = self._allowance(distance, first=max(16 * self.eps, 1e-3), least=max(4 * self.eps, 1e-4))
        return Distances("output", names, distance, np.maximum(allowed, np.minimum(drift, 5 * self.loose)))

    def _gradients(self) -> Distances:
        sizes = [
            np.nan_to_num(np.fmax(a.grad_norm, b.grad_norm / self.factor), posinf=0.0)
            / math.sqrt(math.prod(a.shape))
            for a, b in self.tensors.values()
        ]
        # Some gradients are zero but for rounding, such as a key's bias. Others pass near zero at some step.
        floor = np.median(sizes, axis=0) * max(self.loose, 0.01)
        rows = []
        for (a, b), size in zip(self.tensors.values(), sizes, strict=True):
            size = np.maximum(np.maximum(size, np.median(size)), floor)
            grad_b, norm_b = b.grad / self.factor[:, None], b.grad_norm / self.factor
            sampled = np.maximum(np.maximum(_norm(a.grad), _norm(grad_b)), size * math.sqrt(a.grad.shape[1]))
            apart = _over(_norm(np.nan_to_num(a.grad) - np.nan_to_num(grad_b)), sampled)
            # The norm covers every element, and so the few rows of an embedding that a batch uses.
            apart = np.maximum(apart, _over(abs(a.grad_norm - norm_b), size * math.sqrt(math.prod(a.shape))))
            apart = np.where(np.isfinite(a.grad_norm) & np.isfinite(norm_b), apart, np.inf)
            rows.append(np.where(self.overflowed, 0.0, apart))
        distance = np.array(rows)
        allowed = self._allowance(distance, first=5 * self.loose, least=max(4 * self.eps, 1e-4))
        return Distances("gradient", list(self.tensors), distance, allowed)

    def _updates(self) -> Distances:
        distance, allowed = [], []
        for a, b in self.tensors.values():
            grads = [
                np.nan_to_num(g, posinf=0.0, neginf=0.0) for g in (a.grad, b.grad / self.factor[:, None])
            ]
            grad_a, grad_b = (g * ~self.overflowed[:, None] for g in grads)
            # Adam makes a full step of a gradient that is all noise, so judge where the gradients agree.
            noise = np.sqrt(
                _over(np.cumsum((grad_a - grad_b) ** 2, 0), np.cumsum(grad_a**2 + grad_b**2, 0) / 2)
            )
            trusted = noise <= 0.1
            step_a, step_b = (np.where(trusted, t.after - t.before, 0.0) for t in (a, b))
            stored = formats.coarsest(a.stored, b.stored)
            # Rounding excuses one spacing, unless it takes the updates of one run and not of the other.
            grid = stored if a.loses_updates == b.loses_updates else "float32"
            slack = 2 * formats.spacing(np.fmax(abs(a.before), abs(b.before)), grid)
            apart = _norm(np.maximum(abs(step_a - step_b) - slack, 0.0))
            distance.append(_over(apart, np.maximum(_norm(step_a), _norm(step_b))))
            state = formats.epsilon(
                formats.coarsest(stored, self.a.setup["moments"], self.b.setup["moments"])
            )
            allowed.append(max(0.02, 8 * state) + 5 * np.where(trusted, noise, 0.0).max(axis=1))
        return Distances("update", list(self.tensors), np.array(distance), np.array(allowed))

    def _allowance(self, distance: Array, first: float, least: float) -> Array:
        allowed = np.full_like(distance, first)
        history, parted = np.zeros(len(distance)), False
        start = int(np.argmin(self.overflowed))
        for step in range(start + 1, self.steps if len(distance) else 0):
            last = distance[:, step - 1]
            # What follows a fault is not noise, and must not raise the bar.
            parted = parted or bool((last > allowed[:, step - 1]).any())
            history = history if parted else np.maximum(history, np.maximum(last, np.median(last)))
            # Noise can set in late, once two weights round apart, but then it is in most tensors at once.
            sudden = min(_OUTLIER * float(np.median(distance[:, step])), first / 2)
            allowed[:, step] = np.maximum(_GROWTH * history, max(least, sudden))
        return allowed


def _norm(samples: Array) -> Array:
    return np.sqrt(np.nansum(np.square(samples), axis=1))


def _over(top: Array, bottom: Array) -> Array:
    return np.nan_to_num(top / bottom, nan=0.0, posinf=0.0)
