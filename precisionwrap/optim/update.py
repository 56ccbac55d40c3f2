"""Stepping a stock optimizer by one of our rules. Its groups and its state stay where they were."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.numerics import fusion, noise
from precisionwrap.optim.rules import Rule, rule_for
from precisionwrap.policy import Policy
from precisionwrap.shards.shard import Shard


class _Launch(NamedTuple):
    """One call of the kernel."""

    scalars: tuple[float, ...]
    noise_key: tuple[int, ...]
    tensors: list[Tensor | None]


def step(optimizer: Optimizer, policy: Policy, factors: Mapping[Shard, float]) -> None:
    """Update each shard in `factors`, whose gradient is read as multiplied by its factor."""
    rule = rule_for(optimizer, policy)
    launches = list(_launches(optimizer, rule, policy.seed, factors))
    if not launches:
        return
    # Two small uploads serve the whole step.
    device = next(iter(factors)).local.device
    scalars = torch.tensor([launch.scalars for launch in launches], dtype=torch.float32)
    keys = torch.tensor([launch.noise_key for launch in launches], dtype=torch.int32)
    scalars, keys = scalars.to(device, non_blocking=True), keys.to(device, non_blocking=True)
    unbiased = policy.update != "nearest"
    for row, key, launch in zip(scalars, keys, launches, strict=True):
        fusion.run_fused(rule.kernel, device, row.data, key.data, unbiased, *launch.tensors)


def _launches(
    optimizer: Optimizer, rule: Rule, seed: int, factors: Mapping[Shard, float]
) -> Iterator[_Launch]:
    shard_of = {id(shard.param): shard for shard in factors}
    limit = fusion.chunk_limit()
    for group in optimizer.param_groups:
        group = {name: _number(value) for name, value in group.items()}
        for param in group["params"]:
            shard = shard_of.get(id(param))
            if shard is None or (grad := shard.grad) is None:
                continue
            state = optimizer.state[param]
            state["step"] = int(state.get("step", 0)) + 1
            update = rule.prepare(
                group, state, shard, -factors[shard] if group["maximize"] else factors[shard]
            )
            tensors = [shard.local, shard.hidden, grad, *(shard.flat(state[name]) for name in update.moments)]
            for start, stop in noise.chunks(shard.start, shard.stop, limit):
                here = slice(start - shard.start, stop - shard.start)
                pieces = (
                    tensors
                    if stop - start == len(grad)
                    else [t if t is None else t[here].data for t in tensors]
                )
                yield _Launch(update.scalars, noise.key(seed, state["step"], shard.name, start), pieces)


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) else value
