"""The memory that a plan takes in training. It needs no weights, so it also serves for a job yet to be launched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from precisionwrap.averages.ema import average_dtype
from precisionwrap.backends.base import Backend
from precisionwrap.describe.state_size import state_bytes
from precisionwrap.internals.nested import tensors_in
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.packed.choice import packed_bytes
from precisionwrap.plan.plan import Plan, TensorPlan, Unit
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.reduce import ordered
from precisionwrap.reduce.micro_batches import SHORT_SUM, held_aside_in

UNITS_IN_FLIGHT = 2  # one is at work, while the next is gathered or the last is updated


class Size(NamedTuple):
    """In bytes. Ranks are taken to have even shares."""

    whole: int  # of one copy of the model
    per_rank: float


@dataclass(frozen=True)
class Footprint:
    plan: Plan
    policy: Policy
    config: BackendConfig
    backend: type[Backend]
    ranks: int
    shard_count: int  # how many ranks share one copy of the weights
    optimizers: Sequence[Optimizer] = ()  # with none, it is taken to be AdamW
    averages: Sequence[torch.dtype] = ()  # of each `Ema`

    # What stays from step to step, or through all of one

    def state(self, micro_batches: int) -> dict[str, Size]:
        """By what they are, the parts that take memory, with so many micro-batches a step."""
        accumulates = micro_batches > 1
        policy, parts = self.policy, {"packed weights": self._size(packed_bytes, self.packed)}
        others = [tensor for tensor in self.plan.params if not tensor.packed]
        parts["other weights" if self.packed else "weights"] = self._size(_weight_bytes, others)
        if not self.frees_gradients(accumulates):
            parts["gradients"] = self._size(_gradient_bytes, self._trainable)
        if accumulates or policy.reproducible:
            parts["their sum"] = self._sums(is_long=micro_batches > SHORT_SUM)
        names = dict.fromkeys(type(optimizer).__name__ for optimizer in self.optimizers) or ["AdamW"]
        parts[f"{'/'.join(names)} state"] = self._optimizer_state()
        parts["averages" if len(self.averages) > 1 else "average"] = self._size(
            self._average_bytes, self._trainable
        )
        return {name: size for name, size in parts.items() if size.whole}

    def frees_gradients(self, accumulates: bool) -> bool:
        return self.policy.update_in_backward and self.why_gradients_stay(accumulates) is None

    def why_gradients_stay(self, accumulates: bool) -> str | None:
        """What keeps `update_in_backward` from freeing them."""
        if self.policy.reproducible:
            return "under reproducible, their sums are complete only when backward ends"
        if self.backend.keeps_gradient_memory:
            return f"on {self.config.name}, the buckets keep all the gradients' memory"
        return "they add up over several micro-batches" if accumulates else None

    # What comes and goes within a step, in bytes on each rank

    def waiting_gradients(self) -> float:
        """Under `update_in_backward`: the root unit's, which are final only at the end, and those in flight."""
        *inner, root = (
            self._size(_gradient_bytes, [tensor for tensor in unit.params if tensor.trainable]).per_rank
            for unit in self.plan.units
        )
        return root + sum(sorted(inner)[-UNITS_IN_FLIGHT:])

    def compute_copies(self) -> int:
        """Of the weights that no unit gathers, and that are computed in another dtype than they are stored in."""
        whole = [tensor for tensor in self.plan.params if not self._is_sharded(tensor) and not tensor.packed]
        return sum(t.numel * t.compute.itemsize for t in whole if t.compute != t.storage)

    def widened_at_once(self) -> int:
        """The root unit's packed weights and one other unit's, beside the runs that are gathered for it or the next."""
        *inner, root = (sum(t.numel * t.compute.itemsize for t in unit.packed) for unit in self.plan.units)
        gathered = max(sum(map(packed_bytes, unit.packed)) for unit in self.plan.units)
        return root + max(inner, default=0) + (gathered if self.shard_count > 1 else 0)

    def largest_unit(self) -> tuple[Unit, int]:
        return max(((unit, _gathered_bytes(unit)) for unit in self.plan.units), key=lambda pair: pair[1])

    def gathered_at_once(self) -> int:
        """The root unit stays gathered from forward to backward. Under zero2, all do."""
        *inner, root = map(_gathered_bytes, self.plan.units)
        return root + sum(inner if self.config.shard == "zero2" else sorted(inner)[-UNITS_IN_FLIGHT:])

    @property
    def packed(self) -> list[TensorPlan]:
        return [tensor for tensor in self.plan.params if tensor.packed]

    @property
    def _trainable(self) -> list[TensorPlan]:
        return [tensor for tensor in self.plan.params if tensor.trainable]

    def _is_sharded(self, tensor: TensorPlan) -> bool:
        return self.backend.is_sharded and (not tensor.whole or tensor.packed is not None)

    def _size(self, bytes_of: Callable[[TensorPlan], int], tensors: Sequence[TensorPlan]) -> Size:
        sizes = {tensor: bytes_of(tensor) for tensor in tensors}
        shares = (size / self.shard_count if self._is_sharded(t) else size for t, size in sizes.items())
        return Size(sum(sizes.values()), sum(shares))

    def _sums(self, is_long: bool) -> Size:
        size = self._size(partial(self._sum_bytes, is_long), self._trainable)
        count = sum(tensor.numel for tensor in self._trainable)
        # Under `reproducible`, replicas too add up only a share each, unless the model is small.
        if self.policy.reproducible and not self.backend.is_sharded and count * self.ranks > ordered.SMALL:
            return Size(size.whole, size.whole / self.ranks)
        return size

    def _sum_bytes(self, is_long: bool, tensor: TensorPlan) -> int:
        dtype = held_aside_in(tensor, self.policy, is_long)
        return 0 if dtype is None else tensor.numel * dtype.itemsize

    def _average_bytes(self, tensor: TensorPlan) -> int:
        return sum(tensor.numel * average_dtype(tensor, dtype).itemsize for dtype in self.averages)

    def _optimizer_state(self) -> Size:
        if not self.optimizers:
            return self._size(_two_moments, self._trainable)
        groups = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        group_of = {id(param): index for index, (_, group) in enumerate(groups) for param in group["params"]}
        known: dict[object, int] = {}  # each answer costs a step on the meta device, and layers repeat

        def bytes_of(tensor: TensorPlan) -> int:
            if (index := group_of.get(id(tensor.get()))) is None:
                return 0
            kind = index, tensor.shape, tensor.storage, tensor.state_dtype
            if kind not in known:
                known[kind] = _state_bytes(groups[index][0], tensor)
            return known[kind]

        return self._size(bytes_of, self._trainable)


def amount(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _state_bytes(optimizer: Optimizer, tensor: TensorPlan) -> int:
    param = tensor.get()
    if (
        param.is_meta
        or granularity_of(optimizer) is not Granularity.UNKNOWN
        or torchao.is_its_optimizer(optimizer)
    ):
        return state_bytes(optimizer, tensor)
    # That steps a copy of the optimizer. The copy of an unknown one may reach real weights, as a wrapper's would.
    held = [value for value in tensors_in(optimizer.state.get(param, {})) if value.ndim]
    if not held:
        return _two_moments(tensor)
    return sum(
        (tensor.numel if value.shape == param.shape else value.numel()) * value.itemsize for value in held
    )


def _two_moments(tensor: TensorPlan) -> int:
    return 2 * tensor.numel * tensor.state_dtype.itemsize


def _weight_bytes(tensor: TensorPlan) -> int:
    return tensor.numel * (tensor.storage.itemsize + (1 if tensor.hidden_bits else 0))


def _gradient_bytes(tensor: TensorPlan) -> int:
    return tensor.numel * tensor.storage.itemsize


def _gathered_bytes(unit: Unit) -> int:
    return sum(tensor.numel for tensor in unit.sharded) * unit.compute.itemsize
