"""The norm of the whole gradient, in one collective and with no read from the device."""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm

from precisionwrap.base import torch_private
from precisionwrap.numerics import fusion
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

_CPU_SPAN = 1 << 17  # an fp64 copy of this many elements stays in the cache


@dataclass(eq=False)
class Measurement:
    """Equal on all ranks, and still on the device."""

    # The unscaled norm; the index of the first non-finite gradient; how far ranks' routes differ.
    values: Tensor
    shards: Sequence[Shard]  # what the index counts
    loss_scale: float

    @property
    def norm(self) -> Tensor:
        return self.values[0]


def measure(runtimes: Sequence[Runtime], held: Collection[Shard], norm_type: float) -> Measurement:
    world = max((runtime.world for runtime in runtimes), key=lambda world: world.size)
    shards = [shard for runtime in runtimes for shard in runtime.shards()]
    scale = next((shard.grad_scale for shard in shards if shard in held), 1.0)
    for shard in held:
        shard.rescale(scale)
    grads = {
        shard: grad for shard in shards if shard in held and (grad := shard.grad) is not None and len(grad)
    }

    # In fp64 no finite gradient overflows, and how it is sharded no longer shows in the fp32 result.
    dtype = _widest(world.device)
    fuse = any(has_update_rule(runtime.policy) for runtime in runtimes)
    norms: dict[Shard, Tensor] = {}
    for storage in dict.fromkeys(grad.dtype for grad in grads.values()):  # a foreach kernel takes one dtype
        alike = {shard: grad for shard, grad in grads.items() if grad.dtype == storage}
        norms.update(zip(alike, _norms(list(alike.values()), norm_type, dtype, fuse), strict=True))
    zero = torch.zeros((), dtype=dtype, device=world.device)
    every = torch.stack([*(norms.get(shard, zero) for shard in shards), zero / 0])
    owned = torch.stack([zero, *(norm for shard, norm in norms.items() if shard.owner)])
    # A copy adds nothing to the norm, unless it is not finite. The last entry stands for "no such tensor".
    local = _scaled_norm(owned, norm_type) + (every[:-1] * 0).sum()
    first_bad = every.isfinite().logical_not().to(dtype).argmax().to(dtype)
    route = sum(runtime.backend.take_route() for runtime in runtimes)

    ranks = world.stack(torch.stack([local, first_bad, zero + route]))
    total = _scaled_norm(ranks[:, 0], norm_type) / scale
    return Measurement(
        torch.stack([total, ranks[:, 1].min(), ranks[:, 2].max() - ranks[:, 2].min()]), shards, scale
    )


def _norms(grads: list[Tensor], norm_type: float, dtype: torch.dtype, fuse: bool) -> Sequence[Tensor]:
    if norm_type == math.inf:
        return [torch.stack(grad.aminmax()).abs().max().to(dtype) for grad in grads]
    if norm_type != 2 or dtype != torch.float64:
        spans = ([_scaled_norm(span.to(dtype), norm_type) for span in grad.split(1 << 22)] for grad in grads)
        return [_scaled_norm(torch.stack(parts), norm_type) for parts in spans]
    if grads[0].device.type != "cpu":
        return torch_private.foreach_norm(grads, 2, dtype=dtype)
    # A CPU would convert each whole gradient before it took the norm.
    fuse = fuse and not fusion.is_eager()
    return torch.stack([_sum_of_squares_on_cpu(grad, fuse) for grad in grads]).sqrt().unbind()


def _sum_of_squares_on_cpu(grad: Tensor, fuse: bool) -> Tensor:
    if len(grad) <= _CPU_SPAN:
        wide = grad.double()
        return wide.dot(wide)
    if fuse:
        return fusion.run_fused(_sum_of_squares, grad.device, grad)
    return torch.stack([_sum_of_squares_on_cpu(span, False) for span in grad.split(_CPU_SPAN)]).sum()


def _sum_of_squares(grad: Tensor) -> Tensor:
    return grad.float().double().square().sum()


def _scaled_norm(values: Tensor, norm_type: float) -> Tensor:
    """A norm whose powers cannot overflow. NaN and inf still come through, as one or the other."""
    largest = values.abs().max().clamp(min=torch.finfo(values.dtype).tiny)
    return vector_norm(values / largest, norm_type) * largest


@functools.cache
def _widest(device: torch.device) -> torch.dtype:
    try:
        probe = torch.full((2,), 1e200, dtype=torch.float64, device=device)
        return torch.float64 if probe.sum().item() == 2e200 else torch.float32  # some devices narrow silently
    except (RuntimeError, TypeError):
        return torch.float32
