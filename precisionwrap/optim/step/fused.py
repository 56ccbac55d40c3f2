"""Stepping torch's Adam or SGD by one of our kernels, which computes in fp32 and rounds each result once."""

from collections.abc import Iterable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.codegen import fusion
from precisionwrap.codegen.fusion import Job
from precisionwrap.optim.state import int8_moments
from precisionwrap.optim.state.layout import KERNEL_MOMENTS, ParamGroup
from precisionwrap.optim.step.fused_rules import AdamRule, Rule, rule_for
from precisionwrap.optim.step.stepper import Batch, Stepper
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard


class FusedStepper(Stepper):
    """The optimizer's `step()` is never called. One launch updates all tensors that share their dtypes."""

    def __init__(self, optimizer: Optimizer, models: ModelSet, groups: Mapping[Shard, ParamGroup]) -> None:
        super().__init__(optimizer, models, groups)
        self._rule = rule_for(optimizer)
        is_adam = self._rule is AdamRule
        self._in_int8 = {shard for shard in groups if is_adam and shard.plan.state_dtype == torch.int8}

    def _apply_factors(self, batch: Batch) -> Batch:
        return batch  # the kernel does so as it reads

    def _remember(self, batch: Batch) -> None:
        """Nothing: `take_back` can count a step back, and `_advance_units` remembers the rest."""

    def _update(self, batch: Batch, count: int) -> None:
        rules = self._rules(batch)
        in_int8 = self._in_int8.intersection(rules)
        if in_int8:
            own = batch.only(in_int8)
            self._launch(own, count, rules, self._advance_units(own, cast(Mapping[Shard, AdamRule], rules)))
        if len(in_int8) < len(rules):
            own = batch.only(rules.keys() - in_int8)
            self._launch(own, count, rules, None if own.gates is None else own.gates[:, None])

    def take_back(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            if self._undo.take_back(shard) or not (state := self.optimizer.state.get(shard.param)):
                continue
            state["step"] -= 1
            first_moment = next((state[key] for key in KERNEL_MOMENTS if state.get(key) is not None), None)
            if not state["step"] and (first_moment is None or not shard.unwrap(first_moment).any()):
                del self.optimizer.state[shard.param]  # that update created it

    def _rules(self, batch: Batch) -> dict[Shard, Rule]:
        """The rule of each shard that has a gradient. Each group's options are read once."""
        of_group: dict[int, Rule] = {}
        rules = {}
        for shard in batch.factors:
            if shard.param.grad is not None:
                group = self.groups[shard]
                if id(group) not in of_group:
                    of_group[id(group)] = self._rule(group)
                rules[shard] = of_group[id(group)]
        return rules

    def _advance_units(self, batch: Batch, rules: Mapping[Shard, AdamRule]) -> Tensor:
        """For 8-bit moments, a row for each tensor: its gate, and the two units that the kernel takes after it."""
        assert batch.norms is not None
        states, beta2, l2 = [], [], []
        for shard in batch.factors:
            state, rule = self.optimizer.state[shard.param], rules[shard]
            # Only a span that is about to change needs more than `take_back` can work out by itself.
            if batch.gates is None or state.get(int8_moments.SPAN) == rule.steady_span:
                self._undo.forget(shard)
            else:
                self._undo.remember(shard)
            states.append(state)
            beta2.append(rule.beta2)
            l2.append(rule.l2)
        units = int8_moments.advance(states, beta2, l2, batch.norms)
        return torch.stack([torch.ones_like(units[0]) if batch.gates is None else batch.gates, *units], dim=1)

    def _launch(self, batch: Batch, count: int, rules: Mapping[Shard, Rule], gates: Tensor | None) -> None:
        """A GPU idles while this loop runs, so it makes no tensor, not even a view."""
        states, seed = self.optimizer.state, self.policy.seed
        jobs: list[Job] = []
        for row, (shard, factor) in enumerate(batch.factors.items()):
            state, rule, unwrap = states[shard.param], rules[shard], shard.unwrap
            scalars = rule.advance(state, shard, factor)
            tensors = [unwrap(shard.param), shard.hidden, shard.shaped_grad]
            for key in rule.moments:
                tensors.append(unwrap(state[key]))
            jobs += fusion.jobs_for(
                scalars, tensors, shard.start, seed=seed, step=count, name=shard.name, gate_row=row
            )
        fusion.update(self._rule.kernel, self.policy.update != "nearest", jobs, self.device, gates)
