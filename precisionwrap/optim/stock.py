"""Stepping an optimizer by its own rule."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.base import torch_private
from precisionwrap.libraries import torchao
from precisionwrap.numerics import noise
from precisionwrap.optim import guards
from precisionwrap.optim.clip import multiply_
from precisionwrap.shards.shard import Shard


def step(
    optimizer: Optimizer, factors: Mapping[Shard, float], device: torch.device, seed: int, count: int
) -> None:
    """Multiply each gradient by its factor, and step."""
    grads: defaultdict[float, list[Tensor]] = defaultdict(list)
    for shard, factor in factors.items():
        if (grad := shard.grad) is not None:
            grads[factor].append(grad)
    inner: Any = optimizer
    # A fused kernel can apply one factor as it reads, so that unscaling and clipping cost no pass of their own.
    in_kernel = len(grads) == 1 and 1.0 not in grads and torch_private.takes_grad_scale(optimizer)
    if in_kernel:
        inner.grad_scale = torch.full((), 1 / next(iter(grads)), dtype=torch.float32, device=device)
    else:
        for factor in grads.keys() - {1.0}:
            multiply_(grads[factor], torch.full((), factor, dtype=torch.float32, device=device))
    try:
        with guards.trusted(), _same_noise_on_all_ranks(optimizer, device, seed, count):
            optimizer.step()
    finally:
        if in_kernel:
            del inner.grad_scale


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
