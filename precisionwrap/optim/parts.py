"""The inner optimizers of a wrapped one: what each holds, and how each takes its step."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.optim import guards
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.optim.state import layout
from precisionwrap.optim.state.layout import ParamGroup
from precisionwrap.optim.step import chunked, exchange, fused, partial_step, stock, whole_tensor
from precisionwrap.optim.step.choice import Method, method_for
from precisionwrap.optim.step.stand_ins import Task
from precisionwrap.policy import Policy, has_update_rule
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

Homes = Mapping[int, tuple[Runtime, Shard]]  # by the id of a parameter
Factors = Mapping[Shard, float]
# A gate is an fp32 scalar on the device, equal on all ranks, that multiplies a gradient as its factor does.
# If it is NaN, the tensor's weight and its state on the device stay as they were.
Gates = Mapping[Shard, Tensor]
Norms = Mapping[Shard, Tensor]  # of each gradient, times its factor and its gate

_adopted: WeakSet[Optimizer] = WeakSet()


@dataclass(frozen=True)
class Part:
    """One inner optimizer, its models, and the trainable shards that it holds. The models share an update rule."""

    optimizer: Optimizer
    runtimes: list[Runtime]
    shards: list[Shard]
    groups: Mapping[Shard, ParamGroup]
    method: Method
    steps_in_pieces: bool  # whether `update` takes some of the shards alone, and gates

    @property
    def policy(self) -> Policy:
        return self.runtimes[0].policy

    def step(
        self, factors: Factors, count: int, gates: Gates | None = None, norms: Norms | None = None
    ) -> None:
        """Take a step, with each gradient multiplied by its factor. `count` keys its rounding noise."""
        factors = self._multiply_early(factors)  # so that hooks see the gradients as the optimizer will
        is_plain = len(factors) == len(self.shards) and not gates and stock.is_uniform(factors)
        if self.method is Method.STOCK and is_plain:
            with guards.trusted():
                stock.step_all(self._task(factors, count, {}, {}), self._device)
        else:
            with self.stepping():
                self.update(factors, count, gates, norms)

    def stepping(self) -> AbstractContextManager[None]:
        """Fires the optimizer's step hooks once, around the updates that make up a step."""
        return partial_step.stepping(self.optimizer)

    @torch.no_grad()
    def update(
        self, factors: Factors, count: int, gates: Gates | None = None, norms: Norms | None = None
    ) -> None:
        """Update the shards in `factors` alone, and fire no hook. Every rank passes the same shards.

        A tensor's result does not depend on which others are updated with it.
        """
        if not factors:
            return
        task = self._task(self._multiply_early(factors), count, gates or {}, norms or {})
        if self.method is Method.KERNEL:
            fused.step(task, self._device)
            return
        for shard in factors:
            if shard in task.gates:
                layout.remember(self.optimizer, shard)
            else:
                layout.forget(shard)
        if self.method is Method.PIECES:
            chunked.step(task)
        elif self.method is Method.WHOLE:
            whole_tensor.step(task, self.runtimes)
        elif self.steps_in_pieces:
            stock.step_some(task, self._device)
        elif len(factors) == len(self.shards) and not gates:
            with torch_private.without_step_hooks(self.optimizer):
                stock.step_all(task, self._device)
        else:
            raise PolicyError(f"{type(self.optimizer).__name__} can only step all of its tensors at once.")

    def take_back(self, shards: Iterable[Shard]) -> None:
        """Undo what the host noted of these shards' latest update, whose gates turned out to be NaN."""
        if self.method is Method.KERNEL:
            fused.take_back(self.optimizer, shards)
            return
        for shard in shards:
            layout.take_back(self.optimizer, shard)

    @property
    def _device(self) -> torch.device:
        return self.runtimes[0].device

    def _task(self, factors: Factors, count: int, gates: Gates, norms: Norms) -> Task:
        return Task(self.optimizer, self.policy, self.groups, factors, gates, norms, count)

    def _multiply_early(self, factors: Factors) -> Factors:
        """Multiply the gradients in place, unless the update does so as it reads. Returns the factors left."""
        if self.method is Method.KERNEL or has_update_rule(self.policy):
            return factors
        for runtime in self.runtimes:
            runtime.gradients.mark_unscaled(factors)
        # A fused kernel can apply a factor, so that unscaling and clipping cost no pass of their own.
        is_fused = self.method is Method.STOCK and torch_private.takes_grad_scale(self.optimizer)
        if is_fused and (self.steps_in_pieces or stock.is_uniform(factors)):
            return factors
        stock.multiply_gradients(factors, self._device)
        return dict.fromkeys(factors, 1.0)


def find_parts(optimizers: Sequence[Optimizer], homes: Homes, default: Runtime) -> list[Part]:
    """Checked on every step, since groups are live. An optimizer with nothing to train follows `default`."""
    parts, seen = [], set()
    for inner in optimizers:
        groups: dict[Shard, ParamGroup] = {}
        runtimes: dict[Runtime, None] = {}
        for group in inner.param_groups:
            for runtime, shard in (_home(param, homes) for param in group["params"]):
                if not shard.plan.trainable:
                    continue
                if shard in seen:
                    raise PolicyError(f"{shard.name} is held twice, so it would step twice. List it once.")
                seen.add(shard)
                groups[shard], runtimes[runtime] = group, None
        parts.append(_make_part(inner, list(runtimes) or [default], groups))
    return parts


def _make_part(optimizer: Optimizer, runtimes: list[Runtime], groups: dict[Shard, ParamGroup]) -> Part:
    if len({(r.policy.update, r.policy.state_dtype, r.policy.reproducible) for r in runtimes}) > 1:
        raise PolicyError("One optimizer holds models with different update rules. Give each its own.")
    method = method_for(optimizer, runtimes[0].policy, (shard.plan for shard in groups))
    for runtime in runtimes:
        if method is Method.STOCK:
            guards.refuse_shape_dependent(optimizer, runtime)
        elif method is Method.WHOLE:
            exchange.placements_of(runtime)  # it reads from the device, which a step should not
    is_known = granularity_of(optimizer) is not Granularity.UNKNOWN
    if is_known and optimizer not in _adopted:
        _adopted.add(optimizer)
        for shard in groups:
            layout.adopt(optimizer, shard)
    return Part(optimizer, runtimes, list(groups), groups, method, steps_in_pieces=is_known)


def _home(param: Tensor, homes: Homes) -> tuple[Runtime, Shard]:
    if id(param) not in homes:
        guards.refuse_stale(param)
        raise PolicyError(
            f"The optimizer holds a tensor of shape {list(param.shape)} from outside the model, whose "
            "gradient no rank would share. Make it a parameter of the model, or wrap its module and "
            "pass both models."
        )
    return homes[id(param)]
