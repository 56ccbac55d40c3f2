"""Giving tensors their memory and their first values, one unit at a time."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError, some
from precisionwrap.numerics import noise
from precisionwrap.plan.plan import Plan, TensorPlan, Unit
from precisionwrap.policy import Policy
from precisionwrap.ranks.group import Group
from precisionwrap.shards.files import Stored
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import Draw, Read, dither_together, store

Weights = str | os.PathLike[str] | Callable[[nn.Module], object] | None


class Loader:
    """A tensor's value comes from a file, else from the function, else from rank 0's own tensor."""

    def __init__(
        self, plan: Plan, policy: Policy, world: Group, stored: dict[str, Stored], weights: Weights
    ) -> None:
        self._draw, self._world, self._stored = Draw(policy.seed, noise.load_step(0, 0)), world, stored
        self._wide: dict[TensorPlan, Tensor] = {}  # this unit's values that are yet to be narrowed or packed
        self._fill = weights if callable(weights) else None
        empty = set(world.gather([t.name for t in plan.tensors if t.get().is_meta])[0])
        self._unset = empty - stored.keys()
        if self._unset and self._fill is None:
            source = "the files lack them" if stored else "no `weights` was given"
            raise PolicyError(
                f"{some(t.name for t in plan.tensors if t.name in self._unset)}: on the meta device, and {source}. "
                "Pass `weights`, and build the model with real buffers, since checkpoints omit some."
            )
        self._fill_all = self._fill is not None and not empty

    @torch.no_grad()
    def materialise(self, unit: Unit) -> None:
        """Leave the unit whole on this rank's device, in its storage dtypes, and equal on all ranks."""
        if self._fill is not None:
            with self._world.together():
                self._run_fill(unit, self._fill)
        for plan in unit.tensors:
            tensor, stored = plan.get(), self._stored.get(plan.name)
            if plan.opaque:
                plan.put(tensor.to(self._world.device))
                continue
            if plan.packed:  # see `source_of`
                if stored is None:
                    self._wide[plan] = self._from_rank_0(plan, tensor)
                continue
            if stored is None:
                value = self._from_rank_0(plan, tensor)
                if plan.narrows_stochastically and value.dtype != plan.storage:
                    self._wide[plan] = value
                value = value.to(plan.storage)
            else:
                value = torch.empty(plan.shape, dtype=plan.storage, device=self._world.device)
                if (plan.is_buffer or plan.quantised) and plan.numel:  # others are read once they are shards
                    value.view(-1).copy_(stored.read(0, plan.numel))
            _assign(plan, value)

    def source_of(self, plan: TensorPlan) -> Read:
        """Ranges of a weight of the unit at hand, as they arrive. It may be asked for once."""
        if plan.name in self._stored:
            return self._stored[plan.name].read
        return partial(_range_of, self._wide.pop(plan))

    @torch.no_grad()
    def fill(self, shards: list[Shard]) -> None:
        """Read this rank's ranges from the files, and give the weights their low bits."""
        with self._world.together():
            for shard in shards:
                plan = shard.plan
                if not plan.quantised and (plan.name in self._stored or plan in self._wide):
                    store(shard, self.source_of(plan), self._draw)
        dither_together(shards, self._draw, self._world)

    def _from_rank_0(self, plan: TensorPlan, tensor: Tensor) -> Tensor:
        device = self._world.device
        value = (
            torch.empty(plan.shape, dtype=plan.original_dtype, device=device)
            if tensor.is_meta
            else tensor.detach().to(device).contiguous()
        )
        self._world.broadcast(value)
        return value

    def _run_fill(self, unit: Unit, fill: Callable[[nn.Module], object]) -> None:
        unset = [plan for plan in unit.tensors if plan.name in self._unset]
        for plan in unset:
            plan.put(
                torch.full(
                    plan.shape,
                    _blank(plan.original_dtype),
                    dtype=plan.original_dtype,
                    device=self._world.device,
                )
            )
        owners = {m for plan in (unit.tensors if self._fill_all else unset) for m, _ in plan.slots.values()}
        for module in unit.module.modules():
            if module in owners:
                fill(module)
        if blank := [plan.name for plan in unset if _has_blanks(plan.get())]:
            raise PolicyError(
                f"The `weights` function left {some(blank)} without a value. It is called with each module, "
                "and must fill all of that module's own parameters and buffers in place."
            )


def _range_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor.view(-1)[start:stop]


def _assign(plan: TensorPlan, value: Tensor) -> None:
    old = plan.get()
    if plan.is_buffer or old.is_meta:
        plan.put(value)
    else:  # the same object, so that references made before wrapping stay true where they can
        old.grad, old.data = None, value


def _blank(dtype: torch.dtype) -> float:
    """A value that no function means to leave."""
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _has_blanks(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return tensor.dtype.itemsize > 1 and bool((tensor == _blank(tensor.dtype)).any())
