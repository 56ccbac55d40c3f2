"""Stepping a stock optimizer by one of our rules. Its groups and its state stay where they were."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.codegen import fusion
from precisionwrap.codegen.fusion import Job
from precisionwrap.optim.state import int8_moments, layout
from precisionwrap.optim.state.layout import ParamGroup
from precisionwrap.optim.step.fused_rules import MOMENTS, AdamRule, Rule, rule_for
from precisionwrap.optim.step.stand_ins import Task
from precisionwrap.shards.shard import Shard


def step(task: Task, device: torch.device) -> None:
    """Update each of the task's shards that has a gradient, which is read times its factor and its gate."""
    rule = rule_for(task.optimizer, task.policy)
    groups = _groups_in_numbers(task)
    gates = dict(task.gates)
    if isinstance(rule, AdamRule):
        gates |= _gates_with_units(
            task, {s: g for s, g in groups.items() if s.plan.state_dtype == torch.int8}
        )
    if jobs := list(_jobs(task, rule, groups, gates)):
        fusion.update(rule.kernel, task.policy.update != "nearest", jobs, device)


def take_back(optimizer: Optimizer, shards: Iterable[Shard]) -> None:
    """Undo what the host noted of an update whose gate was NaN."""
    for shard in shards:
        if not layout.take_back(optimizer, shard) and (own := optimizer.state.get(shard.param)):
            own["step"] -= 1
            first_moment = next((own[name] for name in MOMENTS if own.get(name) is not None), None)
            if not own["step"] and (first_moment is None or not shard.unwrap(first_moment).any()):
                del optimizer.state[shard.param]  # that update created it


def _groups_in_numbers(task: Task) -> dict[Shard, ParamGroup]:
    """The group of each shard that has a gradient, with any rate that is a tensor read once."""
    converted: dict[int, ParamGroup] = {}
    groups = {}
    for shard in task.factors:
        if shard.param.grad is not None:
            group = task.groups[shard]
            if id(group) not in converted:
                converted[id(group)] = {name: _number(value) for name, value in group.items()}
            groups[shard] = converted[id(group)]
    return groups


def _gates_with_units(task: Task, groups: Mapping[Shard, ParamGroup]) -> dict[Shard, Tensor]:
    """For 8-bit moments the kernel takes two more numbers from the device, beside the gate."""
    if not groups:
        return {}
    states = [task.optimizer.state[shard.param] for shard in groups]
    for (shard, group), own in zip(groups.items(), states, strict=True):
        # Only a span that is about to change needs more than `take_back` can work out by itself.
        if task.gates and own.get(int8_moments.SPAN) != int8_moments.steady_span(*group["betas"]):
            layout.remember(task.optimizer, shard)
        else:
            layout.forget(shard)
    units = int8_moments.advance(states, list(groups.values()), torch.stack([task.norms[s] for s in groups]))
    gates = torch.stack([task.gates[s] for s in groups]) if task.gates else units.new_ones(len(groups))
    return dict(zip(groups, torch.cat([gates[:, None], units], dim=1).unbind(), strict=True))


def _jobs(
    task: Task, rule: Rule, groups: Mapping[Shard, ParamGroup], gates: Mapping[Shard, Tensor]
) -> Iterator[Job]:
    """A GPU idles while this runs, so it makes no tensor, not even a view."""
    for shard, group in groups.items():
        own = task.optimizer.state[shard.param]
        own["step"] = int(own.get("step", 0)) + 1
        factor = -task.factors[shard] if group["maximize"] else task.factors[shard]
        scalars, moments = rule.prepare(group, own, shard, factor)
        tensors = [shard.unwrap(shard.param), shard.hidden, shard.shaped_grad]
        tensors += [shard.unwrap(own[name]) for name in moments]
        yield from fusion.jobs_for(
            scalars,
            tensors,
            shard.start,
            seed=task.policy.seed,
            step=task.count,
            name=shard.name,
            gate=gates.get(shard),
        )


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value
