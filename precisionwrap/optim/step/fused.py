"""Stepping torch's Adam or SGD by one of our kernels, which computes in fp32 and rounds each result once."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.codegen import fusion
from precisionwrap.codegen.fusion import Job
from precisionwrap.optim.state import int8_moments
from precisionwrap.optim.state.layout import KERNEL_MOMENTS, ParamGroup
from precisionwrap.optim.step.fused_rules import AdamRule, rule_for
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard


class FusedStepper(Stepper):
    """The optimizer's `step()` is never called. One launch updates all tensors that share their dtypes."""

    def __init__(self, optimizer: Optimizer, models: ModelSet, groups: Mapping[Shard, ParamGroup]) -> None:
        super().__init__(optimizer, models, groups)
        self._rule = rule_for(optimizer)
        is_adam = isinstance(self._rule, AdamRule)
        self._in_int8 = {shard for shard in groups if is_adam and shard.plan.state_dtype == torch.int8}

    def _apply_factors(self, batch: Batch) -> Batch:
        return batch  # the kernel does so as it reads

    def _remember(self, batch: Batch) -> None:
        """Nothing: `take_back` can count a step back, and `_gates_with_units` remembers the rest."""

    def _update(self, batch: Batch, count: int) -> None:
        groups = self._groups_in_numbers(batch)
        gates = batch.gate_of | self._gates_with_units(batch.only(self._in_int8 & groups.keys()), groups)
        if jobs := list(self._jobs(batch, count, groups, gates)):
            fusion.update(self._rule.kernel, self.policy.update != "nearest", jobs, self.device)

    def take_back(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if self._undo.take_back(shard) or not (state := self.optimizer.state.get(shard.param)):
                continue
            state["step"] -= 1
            first_moment = next((state[key] for key in KERNEL_MOMENTS if state.get(key) is not None), None)
            if not state["step"] and (first_moment is None or not shard.unwrap(first_moment).any()):
                del self.optimizer.state[shard.param]  # that update created it

    def _groups_in_numbers(self, batch: Batch) -> dict[Shard, ParamGroup]:
        """The group of each shard that has a gradient, with any rate that is a tensor read once."""
        converted: dict[int, ParamGroup] = {}
        groups = {}
        for shard in batch.factors:
            if shard.param.grad is not None:
                group = self.groups[shard]
                if id(group) not in converted:
                    converted[id(group)] = {name: _number(value) for name, value in group.items()}
                groups[shard] = converted[id(group)]
        return groups

    def _gates_with_units(self, batch: Batch, groups: Mapping[Shard, ParamGroup]) -> dict[Shard, Tensor]:
        """For 8-bit moments the kernel takes two more numbers from the device, beside the gate."""
        if not batch.factors:
            return {}
        assert batch.norms is not None
        states = [self.optimizer.state[shard.param] for shard in batch.factors]
        for shard, state in zip(batch.factors, states, strict=True):
            # Only a span that is about to change needs more than `take_back` can work out by itself.
            is_steady = state.get(int8_moments.SPAN) == int8_moments.steady_span(*groups[shard]["betas"])
            if batch.gates is None or is_steady:
                self._undo.forget(shard)
            else:
                self._undo.remember(shard)
        units = int8_moments.advance(states, [groups[shard] for shard in batch.factors], batch.norms)
        gates = units.new_ones(len(states)) if batch.gates is None else batch.gates
        return dict(zip(batch.factors, torch.cat([gates[:, None], units], dim=1).unbind(), strict=True))

    def _jobs(
        self, batch: Batch, count: int, groups: Mapping[Shard, ParamGroup], gates: Mapping[Shard, Tensor]
    ) -> Iterator[Job]:
        """A GPU idles while this runs, so it makes no tensor, not even a view."""
        for shard, group in groups.items():
            state = self.optimizer.state[shard.param]
            state["step"] = int(state.get("step", 0)) + 1
            factor = -batch.factors[shard] if group["maximize"] else batch.factors[shard]
            scalars, moments = self._rule.prepare(group, state, shard, factor)
            tensors = [shard.unwrap(shard.param), shard.hidden, shard.shaped_grad]
            tensors += [shard.unwrap(state[name]) for name in moments]
            yield from fusion.jobs_for(
                scalars,
                tensors,
                shard.start,
                seed=self.policy.seed,
                step=count,
                name=shard.name,
                gate=gates.get(shard),
            )


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value
