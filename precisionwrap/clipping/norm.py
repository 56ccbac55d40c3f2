"""The norm of the whole gradient, or of each tensor's, with no read from the device."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from precisionwrap.codegen import fusion
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.state import Measurement
from precisionwrap.internals import torch_private
from precisionwrap.policy import Policy
from precisionwrap.ranks.devices import upload
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

_CPU_CHUNK = 1 << 17  # an fp64 copy of this many elements stays in the cache
_CHUNK = 1 << 22
_EXPONENT = 0x7FF << 52  # of an fp64 number


class EachNorm(NamedTuple):
    norms: Tensor  # of each whole tensor's gradient, to fp32's precision
    call_mismatch: Tensor  # as in a `Measurement`
    flags: Tensor  # for each flag that came along, whether any rank has set it


def measure(
    runtimes: Sequence[Runtime], held: Collection[Shard], norm_type: float, *, alone: bool = False
) -> Measurement:
    """Measure the `held` gradients of these models. Collective, unless a rank that holds them whole is `alone`."""
    world = _world(runtimes, alone)
    shards = [shard for runtime in runtimes for shard in runtime.shards()]
    scale = _bring_to_one_scale(runtimes, held)
    if any(_needs_each_norm(runtime.policy) for runtime in runtimes):
        shards = [shard for shard in shards if shard in held]
        each, call_mismatch, _ = measure_each(runtimes, shards, norm_type, alone=alone)
        padded = torch.cat([each, each.new_zeros(1)])  # the last stands for "all are finite"
        norm = joint_norm(padded, norm_type) / scale
        return Measurement(norm, _first_non_finite(padded), call_mismatch, shards, scale, each / scale)

    # In fp64 no finite gradient overflows, and how it is sharded no longer shows in the fp32 result.
    zero = torch.zeros((), dtype=_widest(world.device), device=world.device)
    grads = [shard.shaped_grad if shard in held else None for shard in shards]
    in_order = _norm_of_each([*grads, None], norm_type, zero)  # the last stands for "all are finite"

    # Only a range's owner counts it. Another rank's copy adds zero, unless it is not finite: then it adds NaN.
    owned = upload([*(alone or shard.owner for shard in shards), False], torch.bool, world.device)
    local_norm = joint_norm(in_order * owned, norm_type)
    mine = torch.stack([local_norm, _first_non_finite(in_order), zero + _call_hash(runtimes)])
    local_norms, firsts, call_hashes = world.stack(mine).unbind(dim=1)
    return Measurement(
        norm=joint_norm(local_norms, norm_type) / scale,
        first_non_finite=firsts.min(),
        call_mismatch=call_hashes.max() - call_hashes.min(),
        shards=shards,
        loss_scale=scale,
    )


def _needs_each_norm(policy: Policy) -> bool:
    return policy.reproducible or policy.clip.max_growth is not None or policy.state_dtype == torch.int8


def measure_each(
    runtimes: Sequence[Runtime],
    shards: Sequence[Shard],
    norm_type: float,
    flags: Sequence[bool] = (),
    *,
    alone: bool = False,
) -> EachNorm:
    """One collective, or two under `reproducible`. A tensor's norm does not depend on which others are measured."""
    world = _world(runtimes, alone)
    zero = torch.zeros((), dtype=_widest(world.device), device=world.device)
    grads = [shard.shaped_grad for shard in shards]
    owned = upload([alone or shard.owner for shard in shards], torch.bool, world.device)
    mine = _norm_of_each(grads, norm_type, zero) * owned
    rows = world.stack(torch.cat([mine, upload([_call_hash(runtimes), *flags], zero.dtype, world.device)]))
    local_norms, call_hashes, flag_rows = rows.split([len(shards), 1, len(flags)], dim=1)
    each = _norm_of_columns(local_norms, norm_type)

    if runtimes[0].policy.reproducible and norm_type != math.inf:  # a largest element is exact as it is
        require_exact_norm(norm_type, world.device)
        sums = _exact_sums_of_squares(grads, rough=each.square()) * owned
        each = world.stack(sums).sum(dim=0).sqrt().where(each.isfinite(), each)
    # fp64's last bits depend on the sharding.
    each = each.where(each > 1e38, each.float())
    return EachNorm(each, call_hashes.max() - call_hashes.min(), flag_rows.any(dim=0))


def require_exact_norm(norm_type: float, device: torch.device) -> None:
    if norm_type not in (2, math.inf):
        raise PolicyError(
            f"norm_type is {norm_type}, but reproducible can add up only squares in an order that does not matter. "
            "Use 2 or inf."
        )
    if _widest(device) != torch.float64:
        raise PolicyError(f"reproducible needs float64 for the norm, which {device} lacks. Turn it off.")


def _exact_sums_of_squares(grads: Sequence[Tensor | None], rough: Tensor) -> Tensor:
    """Local sums, whose total over ranks is the same however a tensor is cut. `rough` is near that total."""
    ceilings = (rough.view(torch.int64) & _EXPONENT).view(torch.float64) * 2
    sums, left = fusion.sums_of_squares(grads, rough.device, ceilings)
    for i in left:
        if (grad := grads[i]) is not None:
            for chunk in grad.data.view(-1).split(_CPU_CHUNK if grad.is_cpu else _CHUNK):
                sums[i] += (chunk.double().square() + ceilings[i] - ceilings[i]).sum()
    return sums


def _norm_of_columns(rows: Tensor, norm_type: float) -> Tensor:
    largest = rows.amax(dim=0)
    if len(rows) == 1 or norm_type == math.inf:
        return largest
    unit = largest.clamp(min=torch.finfo(rows.dtype).tiny)
    powers = (rows / unit) ** norm_type
    while (half := len(powers) // 2) > 0:  # `sum` would choose its order by the number of columns
        powers = torch.cat([powers[:half] + powers[half : 2 * half], powers[2 * half :]])
    return powers[0] ** (1 / norm_type) * unit


def _world(runtimes: Sequence[Runtime], alone: bool) -> Group:
    if alone:
        return Group(runtimes[0].device)
    return max((runtime.ranks.gradient for runtime in runtimes), key=lambda world: world.size)


def _call_hash(runtimes: Sequence[Runtime]) -> int:
    return sum(runtime.backend.take_call_hash() for runtime in runtimes)


def _bring_to_one_scale(runtimes: Sequence[Runtime], held: Collection[Shard]) -> float:
    own = {runtime.gradients: [s for s in runtime.shards() if s in held] for runtime in runtimes}
    scale = next((gradients.scale_of(shards[0]) for gradients, shards in own.items() if shards), 1.0)
    for gradients, shards in own.items():
        gradients.rescale(shards, scale)
    return scale


def _norm_of_each(grads: Sequence[Tensor | None], norm_type: float, zero: Tensor) -> Tensor:
    """A vector like `zero` of each gradient's norm. That of an absent or empty one is zero."""
    if norm_type == 2 and zero.dtype == torch.float64:
        sums, left = fusion.sums_of_squares(grads, zero.device)
        norms = sums.sqrt()
    else:
        norms, left = zero.new_zeros(len(grads)), list(range(len(grads)))
    flat = {i: grad.data.view(-1) for i in left if (grad := grads[i]) is not None and grad.numel()}
    for storage in dict.fromkeys(grad.dtype for grad in flat.values()):  # a foreach kernel takes one dtype
        alike = {i: grad for i, grad in flat.items() if grad.dtype == storage}
        positions = upload(list(alike), torch.int64, zero.device)
        norms.index_copy_(
            0, positions, torch.stack(_eager_norms(list(alike.values()), norm_type, zero.dtype))
        )
    return norms


def _first_non_finite(norms: Tensor) -> Tensor:
    """The index of the first norm that is not finite, or else the last index."""
    indices = torch.arange(len(norms), dtype=norms.dtype, device=norms.device)
    return indices.masked_fill(norms.isfinite(), len(norms) - 1).min()


def _eager_norms(grads: list[Tensor], norm_type: float, dtype: torch.dtype) -> list[Tensor]:
    if norm_type == math.inf:
        return [torch.stack(grad.aminmax()).abs().max().to(dtype) for grad in grads]
    if norm_type != 2 or dtype != torch.float64:
        return [_norm_in_chunks(grad, norm_type, dtype) for grad in grads]
    if grads[0].device.type != "cpu":
        return list(torch_private.foreach_norm(grads, 2, dtype=dtype))
    # A CPU would convert each whole gradient before it took the norm.
    return [_sum_of_squares_on_cpu(grad).sqrt() for grad in grads]


def _norm_in_chunks(grad: Tensor, norm_type: float, dtype: torch.dtype) -> Tensor:
    chunks = [joint_norm(chunk.to(dtype), norm_type) for chunk in grad.split(_CHUNK)]
    return joint_norm(torch.stack(chunks), norm_type)


def _sum_of_squares_on_cpu(grad: Tensor) -> Tensor:
    if len(grad) <= _CPU_CHUNK:
        wide = grad.double()
        return wide.dot(wide)
    return torch.stack([_sum_of_squares_on_cpu(chunk) for chunk in grad.split(_CPU_CHUNK)]).sum()


def joint_norm(values: Tensor, norm_type: float) -> Tensor:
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
