"""The norm of the whole gradient, in one collective and with no read from the device."""

import functools
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from precisionwrap.base import torch_private
from precisionwrap.numerics import fusion
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.gradients import Measurement
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

_CPU_CHUNK = 1 << 17  # an fp64 copy of this many elements stays in the cache


def measure(runtimes: Sequence[Runtime], held: Collection[Shard], norm_type: float) -> Measurement:
    """Measure the `held` gradients of these models. Collective."""
    world = max((runtime.world for runtime in runtimes), key=lambda world: world.size)
    shards = [shard for runtime in runtimes for shard in runtime.shards()]
    scale = _bring_to_one_scale(runtimes, held)

    # In fp64 no finite gradient overflows, and how it is sharded no longer shows in the fp32 result.
    zero = torch.zeros((), dtype=_widest(world.device), device=world.device)
    fuse = any(has_update_rule(runtime.policy) for runtime in runtimes)
    norms = _norm_of_each([shard for shard in shards if shard in held], norm_type, zero.dtype, fuse)
    in_order = torch.stack([*(norms.get(shard, zero) for shard in shards), zero])
    owned = torch.stack([zero, *(norm for shard, norm in norms.items() if shard.owner)])

    # Only a range's owner counts it. Another rank's copy adds zero, unless it is not finite: then it adds NaN.
    local_norm = _scaled_norm(owned, norm_type) + (in_order * 0).sum()
    call_hash = zero + sum(runtime.backend.take_call_hash() for runtime in runtimes)
    mine = torch.stack([local_norm, _first_non_finite(in_order), call_hash])
    local_norms, firsts, call_hashes = world.stack(mine).unbind(dim=1)
    return Measurement(
        norm=_scaled_norm(local_norms, norm_type) / scale,
        first_non_finite=firsts.min(),
        call_mismatch=call_hashes.max() - call_hashes.min(),
        shards=shards,
        loss_scale=scale,
    )


def _bring_to_one_scale(runtimes: Sequence[Runtime], held: Collection[Shard]) -> float:
    own = {runtime.gradients: [s for s in runtime.shards() if s in held] for runtime in runtimes}
    scale = next((gradients.scale_of(shards[0]) for gradients, shards in own.items() if shards), 1.0)
    for gradients, shards in own.items():
        gradients.rescale(shards, scale)
    return scale


def _norm_of_each(
    shards: list[Shard], norm_type: float, dtype: torch.dtype, fuse: bool
) -> dict[Shard, Tensor]:
    """The norm of this rank's range of each gradient. Absent and empty ones are left out."""
    grads = {shard: grad for shard in shards if (grad := shard.grad) is not None and len(grad)}
    norms: dict[Shard, Tensor] = {}
    for storage in dict.fromkeys(grad.dtype for grad in grads.values()):  # a foreach kernel takes one dtype
        alike = {shard: grad for shard, grad in grads.items() if grad.dtype == storage}
        norms.update(zip(alike, _norms(list(alike.values()), norm_type, dtype, fuse), strict=True))
    return norms


def _first_non_finite(norms: Tensor) -> Tensor:
    """The index of the first norm that is not finite, or else the last index."""
    indices = torch.arange(len(norms), dtype=norms.dtype, device=norms.device)
    return indices.masked_fill(norms.isfinite(), len(norms) - 1).min()


def _norms(grads: list[Tensor], norm_type: float, dtype: torch.dtype, fuse: bool) -> Sequence[Tensor]:
    if norm_type == math.inf:
        return [torch.stack(grad.aminmax()).abs().max().to(dtype) for grad in grads]
    if norm_type != 2 or dtype != torch.float64:
        return [_norm_in_chunks(grad, norm_type, dtype) for grad in grads]
    if grads[0].device.type != "cpu":
        return torch_private.foreach_norm(grads, 2, dtype=dtype)
    # A CPU would convert each whole gradient before it took the norm.
    fuse = fuse and not fusion.is_eager()
    return torch.stack([_sum_of_squares_on_cpu(grad, fuse) for grad in grads]).sqrt().unbind()


def _norm_in_chunks(grad: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    chunks = [_scaled_norm(chunk.to(dtype), norm_type) for chunk in grad.split(1 << 22)]
    return _scaled_norm(torch.stack(chunks), norm_type)


def _sum_of_squares_on_cpu(grad: Tensor, fuse: bool) -> Tensor:
    if len(grad) <= _CPU_CHUNK:
        wide = grad.double()
        return wide.dot(wide)
    if fuse:
        return fusion.run_fused(_sum_of_squares, grad.device, grad)
    return torch.stack([_sum_of_squares_on_cpu(chunk, False) for chunk in grad.split(_CPU_CHUNK)]).sum()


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
