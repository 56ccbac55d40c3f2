"""How far apart two runs are in each quantity at each step, and how far rounding alone could take them.

No formula bounds a network's rounding error usefully, and it grows from step to step. So the first step gets
a generous allowance from the dtypes, and each later one is held to the noise that the pair has shown so far.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from precisionwrap.diagnostics import formats
from precisionwrap.diagnostics.records import Array
from precisionwrap.diagnostics.trace import TensorTrace, Trace

# Each allowance is a multiple of one of two units of the pair's coarsest dtype. `eps` is the error of one
# rounding. `loose`, its root, is that of a gradient: a unit's ReLU flips with a chance near eps, which changes
# a gradient by about the root of that.

# Outputs and gradients, at the first step and at the least after it.
_FIRST_OUTPUT_EPS, _FIRST_OUTPUT_FLOOR = 16, 1e-3
_FIRST_GRADIENT_LOOSE = 5
_LEAST_EPS, _LEAST_FLOOR = 4, 1e-4

# From step to step.
_GROWTH = 4.0  # how much noise may grow in one step
_OUTLIER = 10.0  # how far above a step's typical tensor another may be

# A gradient is judged against at least this share of the typical tensor's size, or `loose` if that is more.
_SMALLEST_GRADIENT = 0.01

# One factor relates two runs' gradients if this share of three or more tensors lies this near to it.
_FACTOR_SHARE, _FACTOR_TENSORS, _FACTOR_LOOSE = 0.8, 3, 2

# Weights and updates.
_WEIGHT_EPS = 4  # of the stored dtype, for a change between steps
_UPDATE_SPACINGS = 2  # each run rounds once
_UPDATE_EPS, _UPDATE_FLOOR = 8, 0.02  # of the dtype of the weights or the moments
_AGREEING = 0.1  # the most that an element's gradients may have differed for its update to be judged
_UPDATE_PER_GRADIENT = 5  # how much of that difference the optimizer may pass on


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
        self.loose = math.sqrt(self.eps)
        self.first_gradient_allowance = _FIRST_GRADIENT_LOOSE * self.loose
        self.factor = self._common_factor()

    def all_distances(self) -> list[Distances]:
        """In the order in which a step brings them about."""
        gradients = self._gradients()
        return [self._weights(), self._outputs(gradients), gradients, self._updates()]

    def _cut(self, tensor: TensorTrace) -> TensorTrace:
        by_step = ("before", "after", "grad", "grad_norm")
        return replace(tensor, **{name: getattr(tensor, name)[: self.steps] for name in by_step})

    def _common_factor(self) -> Array:
        """At each step, B's gradients over A's, if one factor relates them all from the start. Else ones.

        A loss that is scaled by hand gives such a factor, and so does summing what the other run averages.
        """
        ratios = np.array([b.grad_norm / a.grad_norm for a, b in self.tensors.values()])
        ratios = np.ma.masked_invalid(np.where(ratios == 0, np.nan, ratios))
        typical = np.ma.median(ratios, axis=0).filled(1.0)

        at_first = ratios[:, 0].compressed()
        near_typical = np.abs(at_first / typical[0] - 1) < _FACTOR_LOOSE * self.loose
        shared = len(at_first) >= _FACTOR_TENSORS and near_typical.mean() >= _FACTOR_SHARE
        beyond_rounding = abs(math.log(typical[0])) > self.first_gradient_allowance
        return typical if shared and beyond_rounding else np.ones(self.steps)

    def _weights(self) -> Distances:
        """Changes that were made between two steps, and so not by the optimizer."""
        distance, allowed = [], []
        for a, b in self.tensors.values():
            change_a, change_b = _between_steps(a), _between_steps(b)
            size = np.maximum(_norm(a.before), _norm(b.before))
            distance.append(_over(_norm(change_a - change_b), size))
            # If both runs change the weight between steps, the changes may differ by the smaller one.
            in_both = _over(np.minimum(_norm(change_a), _norm(change_b)), size)
            rounding = _WEIGHT_EPS * formats.epsilon(formats.coarsest(a.stored, b.stored))
            allowed.append(np.maximum(in_both, rounding))
        return Distances("weight", list(self.tensors), np.array(distance), np.array(allowed))

    def _outputs(self, gradients: Distances) -> Distances:
        """The size of what each module returned."""
        names = [name for name in self.a.outputs if name in self.b.outputs]
        distance = np.array([self._output_distance(name) for name in names]).reshape(-1, self.steps)
        allowed = self._allowance(distance, first=max(_FIRST_OUTPUT_EPS * self.eps, _FIRST_OUTPUT_FLOOR))

        # Earlier steps' gradients have moved the weights apart, so outputs may differ as much as those did.
        typical = np.median(gradients.distance, axis=0)
        earlier = np.maximum.accumulate(np.concatenate([[0.0], typical[:-1]]))
        inherited = np.minimum(earlier, self.first_gradient_allowance)
        return Distances("output", names, distance, np.maximum(allowed, inherited))

    def _output_distance(self, name: str) -> Array:
        a, count_a = self.a.outputs[name][: self.steps].T
        b, count_b = self.b.outputs[name][: self.steps].T
        distance = _over(abs(a - b), np.maximum(a, b))
        distance[np.isfinite(a) != np.isfinite(b)] = np.inf
        # Wrappers cast and copy some outputs, so the two runs may not have measured the same ones.
        distance[count_a != count_b] = 0.0
        return distance

    def _gradients(self) -> Distances:
        """Each gradient, unscaled and before clipping."""
        sizes = [self._element_size(a, b) for a, b in self.tensors.values()]
        # Some gradients are zero but for rounding, such as a key's bias, so other tensors set a floor.
        floor = np.median(sizes, axis=0) * max(self.loose, _SMALLEST_GRADIENT)
        rows = []
        for (a, b), size in zip(self.tensors.values(), sizes, strict=True):
            # Others pass near zero at some step, so their other steps set one too.
            size = np.maximum(np.maximum(size, np.median(size)), floor)
            rows.append(self._gradient_distance(a, b, size))
        distance = np.array(rows)
        allowed = self._allowance(distance, first=self.first_gradient_allowance)
        return Distances("gradient", list(self.tensors), distance, allowed)

    def _element_size(self, a: TensorTrace, b: TensorTrace) -> Array:
        """At each step, the root mean square of the larger of the two gradients."""
        norm = np.nan_to_num(np.fmax(a.grad_norm, b.grad_norm / self.factor), posinf=0.0)
        return norm / math.sqrt(math.prod(a.shape))

    def _gradient_distance(self, a: TensorTrace, b: TensorTrace, element_size: Array) -> Array:
        grad_b, norm_b = b.grad / self.factor[:, None], b.grad_norm / self.factor
        samples, elements = a.grad.shape[1], math.prod(a.shape)

        size = np.maximum(np.maximum(_norm(a.grad), _norm(grad_b)), element_size * math.sqrt(samples))
        by_samples = _over(_norm(np.nan_to_num(a.grad) - np.nan_to_num(grad_b)), size)
        # The norm covers every element, and so the few rows of an embedding that a batch uses.
        by_norm = _over(abs(a.grad_norm - norm_b), element_size * math.sqrt(elements))

        distance = np.maximum(by_samples, by_norm)
        distance[~np.isfinite(a.grad_norm) | ~np.isfinite(norm_b)] = np.inf
        distance[self.overflowed] = 0.0
        return distance

    def _updates(self) -> Distances:
        """What the optimizer did to each weight."""
        distance, allowed = [], []
        for a, b in self.tensors.values():
            # Adam makes a full step of a gradient that is all noise, so judge where the gradients agree.
            noise = self._gradient_noise(a, b)
            agreeing = noise <= _AGREEING
            distance.append(_update_distance(a, b, agreeing))

            state = formats.coarsest(a.stored, b.stored, self.a.setup["moments"], self.b.setup["moments"])
            rounding = max(_UPDATE_EPS * formats.epsilon(state), _UPDATE_FLOOR)
            allowed.append(rounding + _UPDATE_PER_GRADIENT * np.where(agreeing, noise, 0.0).max(axis=1))
        return Distances("update", list(self.tensors), np.array(distance), np.array(allowed))

    def _gradient_noise(self, a: TensorTrace, b: TensorTrace) -> Array:
        """For each sample, the relative difference of its gradients over all steps so far."""
        counted = ~self.overflowed[:, None]
        grad_a = np.nan_to_num(a.grad, posinf=0.0, neginf=0.0) * counted
        grad_b = np.nan_to_num(b.grad / self.factor[:, None], posinf=0.0, neginf=0.0) * counted
        difference = np.cumsum((grad_a - grad_b) ** 2, axis=0)
        size = np.cumsum(grad_a**2 + grad_b**2, axis=0) / 2
        return np.sqrt(_over(difference, size))

    def _allowance(self, distance: Array, first: float) -> Array:
        """`first` until a step has not overflowed, and from then on a multiple of the noise so far."""
        allowed = np.full_like(distance, first)
        if not len(distance):
            return allowed
        least = max(_LEAST_EPS * self.eps, _LEAST_FLOOR)
        noise, parted = np.zeros(len(distance)), False
        first_finite = int(np.argmin(self.overflowed))
        for step in range(first_finite + 1, self.steps):
            last = distance[:, step - 1]
            # What follows a fault is not noise, and must not raise the bar.
            parted = parted or bool((last > allowed[:, step - 1]).any())
            if not parted:
                noise = np.maximum(noise, np.maximum(last, np.median(last)))
            # Noise can set in late, once two weights round apart, but then it is in most tensors at once.
            sudden = min(_OUTLIER * float(np.median(distance[:, step])), first / 2)
            allowed[:, step] = np.maximum(_GROWTH * noise, max(least, sudden))
        return allowed


def _between_steps(tensor: TensorTrace) -> Array:
    """How each sample changed from the end of the last step to the start of this one."""
    last_seen = np.vstack([tensor.before[:1], tensor.after[:-1]])
    return tensor.before - last_seen


def _update_distance(a: TensorTrace, b: TensorTrace, judged: NDArray[np.bool_]) -> Array:
    step_a = np.where(judged, a.after - a.before, 0.0)
    step_b = np.where(judged, b.after - b.before, 0.0)
    # Rounding the stored weight is excused, unless it takes the updates of one run and not of the other.
    grid = formats.coarsest(a.stored, b.stored) if a.loses_updates == b.loses_updates else "float32"
    excused = _UPDATE_SPACINGS * formats.spacing(np.fmax(abs(a.before), abs(b.before)), grid)
    apart = _norm(np.maximum(abs(step_a - step_b) - excused, 0.0))
    return _over(apart, np.maximum(_norm(step_a), _norm(step_b)))


def _norm(samples: Array) -> Array:
    """At each step, over the samples that were seen."""
    return np.sqrt(np.nansum(np.square(samples), axis=1))


def _over(top: Array, bottom: Array) -> Array:
    """The ratio, or 0 where there is nothing to compare."""
    return np.nan_to_num(top / bottom, nan=0.0, posinf=0.0)
