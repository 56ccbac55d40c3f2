"""Stepping an optimizer by its own rule, on the parameters themselves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.clipping.clip import multiply_
from precisionwrap.model_libraries import torchao
from precisionwrap.numerics import noise
from precisionwrap.optim.state import layout
from precisionwrap.optim.step import chunked, partial_step
from precisionwrap.optim.step.stand_ins import Task
from precisionwrap.shards.shard import Shard


def multiply_gradients(factors: Mapping[Shard, float], device: torch.device) -> None:
    for factor, shards in _by_factor({s: factor for s, factor in factors.items() if factor != 1}).items():
        grads = [grad for shard in shards if (grad := shard.grad) is not None]
        multiply_(grads, torch.full((), factor, dtype=torch.float32, device=device))


def is_uniform(factors: Mapping[Shard, float]) -> bool:
    """Whether all gradients have one factor."""
    return len(set(factors.values())) <= 1


def step_all(task: Task, device: torch.device) -> None:
    """Call `step` as it is. The factors are all the same, and 1 unless the kernel can apply them."""
    factor = next(iter(task.factors.values()), 1.0)
    with (
        _scaling_in_kernel(task.optimizer, factor, device),
        _same_noise_on_all_ranks(task.optimizer, device, task.policy.seed, task.count),
    ):
        task.optimizer.step()


def step_some(task: Task, device: torch.device) -> None:
    """Step the task's shards alone, with no hooks. The factors are 1 unless the kernel can apply them."""
    limit = chunked.CPU_CHUNK if device.type == "cpu" else chunked.ACCELERATOR_CHUNK
    for factor, shards in _by_factor(task.factors).items():
        with _scaling_in_kernel(task.optimizer, factor, device):
            if ungated := [shard for shard in shards if shard not in task.gates]:
                partial_step.step(task.optimizer, [(shard.param, task.groups[shard]) for shard in ungated])
            for batch in _batches([shard for shard in shards if shard in task.gates], limit):
                _step_gated(task, batch)


def _step_gated(task: Task, shards: list[Shard]) -> None:
    """Step as usual, and then put the old values back where the gate is NaN."""
    old = {shard: {key: t.clone() for key, t in _device_tensors(task, shard).items()} for shard in shards}
    for shard in shards:
        if (grad := shard.grad) is not None:
            multiply_([grad], task.gates[shard])
    partial_step.step(task.optimizer, [(shard.param, task.groups[shard]) for shard in shards])
    for shard in shards:
        closed = task.gates[shard].isnan()
        for key, new in _device_tensors(task, shard).items():
            if key in old[shard]:
                torch.where(closed, old[shard][key], new, out=new)


def _device_tensors(task: Task, shard: Shard) -> dict[str | None, Tensor]:
    """The weight, under the key `None`, and the state that `take_back` does not restore."""
    tensors: dict[str | None, Tensor] = {None: shard.local}
    for key, value in task.optimizer.state.get(shard.param, {}).items():
        if layout.is_device_tensor(value) or layout.is_moment(key, value, shard.param):
            tensors[key] = shard.unwrap(value).detach()
    return tensors


def _batches(shards: Sequence[Shard], limit: int) -> Iterator[list[Shard]]:
    """Runs of at most `limit` local elements, or of one shard that has more."""
    batch: list[Shard] = []
    size = 0
    for shard in shards:
        if batch and size + shard.stop - shard.start > limit:
            yield batch
            batch, size = [], 0
        batch.append(shard)
        size += shard.stop - shard.start
    if batch:
        yield batch


def _by_factor(factors: Mapping[Shard, float]) -> dict[float, list[Shard]]:
    shards: defaultdict[float, list[Shard]] = defaultdict(list)
    for shard, factor in factors.items():
        if shard.shaped_grad is not None:
            shards[factor].append(shard)
    return shards


@contextmanager
def _scaling_in_kernel(optimizer: Any, factor: float, device: torch.device) -> Iterator[None]:
    if factor == 1:
        yield
        return
    optimizer.grad_scale = torch.full((), 1 / factor, dtype=torch.float32, device=device)
    try:
        yield
    finally:
        del optimizer.grad_scale


@contextmanager
def _same_noise_on_all_ranks(
    optimizer: Optimizer, device: torch.device, seed: int, count: int
) -> Iterator[None]:
    """torchao rounds with the global generator, which would part replicas that are seeded apart."""
    if not torchao.rounds_with_global_generator(optimizer):
        yield
        return
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        module: Any = torch.default_generator if on_cpu else torch.get_device_module(device)
        module.manual_seed(noise.key(seed, count, "", 0)[1] & 0xFFFFFFFF)
        yield
