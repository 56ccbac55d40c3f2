"""Stepping a stock optimizer by one of our rules. Its groups and its state stay where they were."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.numerics import fusion, noise
from precisionwrap.numerics.fusion import Job
from precisionwrap.optim.rules import Rule, rule_for
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard


def step(optimizer: Optimizer, policy: Policy, factors: Mapping[Shard, float]) -> None:
    """Update each shard in `factors`, whose gradient is read as multiplied by its factor."""
    rule = rule_for(optimizer, policy)
    if jobs := list(_jobs(optimizer, rule, policy.seed, factors)):
        fusion.update(rule.kernel, policy.update != "nearest", jobs, next(iter(factors)).local.device)


def _jobs(optimizer: Optimizer, rule: Rule, seed: int, factors: Mapping[Shard, float]) -> Iterator[Job]:
    """A GPU idles while this runs, so it makes no tensor, not even a view."""
    shard_of = {id(shard.param): shard for shard in factors}
    for group in optimizer.param_groups:
        group = {name: _number(value) for name, value in group.items()}
        for param in group["params"]:
            shard = shard_of.get(id(param))
            if shard is None or (grad := shard.shaped_grad) is None:
                continue
            state = optimizer.state[param]
            state["step"] = int(state.get("step", 0)) + 1
            factor = -factors[shard] if group["maximize"] else factors[shard]
            scalars, moments = rule.prepare(group, state, shard, factor)
            tensors = [
                shard.unwrap(param),
                shard.hidden,
                grad,
                *[shard.unwrap(state[name]) for name in moments],
            ]
            count = grad.numel()
            for start, stop in noise.chunks(shard.start, shard.start + count, noise.BLOCK):
                here = slice(start - shard.start, stop - shard.start)
                pieces = tensors if stop - start == count else [_part(t, here) for t in tensors]
                yield Job(scalars, noise.key(seed, state["step"], shard.name, start), pieces)


def _part(tensor: Tensor | None, here: slice) -> Tensor | None:
    return None if tensor is None else tensor.data.view(-1)[here]


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value
