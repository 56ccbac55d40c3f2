"""Stepping a stock optimizer by one of our rules. Its groups and its state stay where they were."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.numerics import fusion
from precisionwrap.numerics.fusion import Job
from precisionwrap.optim.rules import MOMENTS, Rule, rule_for
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard


def step(
    optimizer: Optimizer,
    policy: Policy,
    factors: Mapping[Shard, float],
    gates: Mapping[Shard, Tensor] | None = None,
) -> None:
    """Update each shard in `factors`, whose gradient is read as multiplied by its factor and its gate."""
    rule = rule_for(optimizer, policy)
    if jobs := list(_jobs(optimizer, rule, policy.seed, factors, gates or {})):
        fusion.update(rule.kernel, policy.update != "nearest", jobs, next(iter(factors)).local.device)


def take_back(optimizer: Optimizer, shards: Iterable[Shard]) -> None:
    """Undo what the host noted of an update whose gate was NaN."""
    for shard in shards:
        if state := optimizer.state.get(shard.param):
            state["step"] -= 1
            first_moment = next((state[name] for name in MOMENTS if state.get(name) is not None), None)
            if not state["step"] and (first_moment is None or not shard.unwrap(first_moment).any()):
                del optimizer.state[shard.param]  # that update created it


def _jobs(
    optimizer: Optimizer, rule: Rule, seed: int, factors: Mapping[Shard, float], gates: Mapping[Shard, Tensor]
) -> Iterator[Job]:
    """A GPU idles while this runs, so it makes no tensor, not even a view."""
    shard_of = {id(shard.param): shard for shard in factors}
    for group in optimizer.param_groups:
        shards = [shard_of[id(param)] for param in group["params"] if id(param) in shard_of]
        group = {name: _number(value) for name, value in group.items()} if shards else group
        for shard in shards:
            if (grad := shard.shaped_grad) is None:
                continue
            state = optimizer.state[shard.param]
            state["step"] = int(state.get("step", 0)) + 1
            factor = -factors[shard] if group["maximize"] else factors[shard]
            scalars, moments = rule.prepare(group, state, shard, factor)
            tensors = [
                shard.unwrap(shard.param),
                shard.hidden,
                grad,
                *[shard.unwrap(state[name]) for name in moments],
            ]
            yield from fusion.jobs_for(
                scalars,
                tensors,
                shard.start,
                seed=seed,
                step=state["step"],
                name=shard.name,
                gate=gates.get(shard),
            )


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value
