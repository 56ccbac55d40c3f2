"""The norm of the whole gradient, or of each tensor's, with no read from the device.

Each rank takes the norms of its own ranges in fp64, in which no finite gradient overflows, and how a tensor is
sharded no longer shows in an fp32 result. Ranks then exchange one joint norm each or, if the policy needs them,
one for each tensor.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.linalg import vector_norm

from precisionwrap.codegen import fusion
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.state import Measurement
from precisionwrap.internals import torch_private
from precisionwrap.policy import Policy
from precisionwrap.ranks.devices import constant, upload
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.shards.shard import Shard

_CPU_CHUNK = 1 << 17  # an fp64 copy of this many elements stays in the cache
_CHUNK = 1 << 22
_EXPONENT = 0x7FF << 52  # of an fp64 number
_FITS_FP32 = 1e38


class EachNorm(NamedTuple):
    norms: Tensor  # of each whole tensor's gradient, to fp32's precision
    call_mismatch: Tensor | None  # as in a `Measurement`; `None` if there is no other rank to differ from
    flags: Tensor | None  # the flags that came along, a row for each rank, if there are several


def measure(
    models: ModelSet, held: Collection[Shard], norm_type: float, *, alone: bool = False
) -> Measurement:
    """Measure the `held` gradients of these models. Collective, unless a rank that holds them whole is `alone`."""
    everything = models.shards()
    shards = [shard for shard in everything if shard in held]
    scale = models.bring_to_one_scale(shards)
    if any(_needs_each_norm(runtime.policy) for runtime in models):
        each, call_mismatch, _ = measure_each(models, shards, norm_type, alone=alone)
        call_mismatch = each.new_zeros(()) if call_mismatch is None else call_mismatch
        padded = torch.cat([each, each.new_zeros(1)])
        norm = joint_norm(padded, norm_type) / scale
        return Measurement(norm, _first_non_finite(padded), call_mismatch, shards, scale, each / scale)

    ranks = _ranks(models, alone)
    grads = [shard.shaped_grad if shard in held else None for shard in everything]
    padded = _local_norms([*grads, None], norm_type, ranks.device)
    owned = _only_owned(padded, [*(alone or shard.owner for shard in everything), False])
    call_hash = padded.new_full((), models.take_call_hash())
    mine = torch.stack([joint_norm(owned, norm_type), _first_non_finite(padded), call_hash])
    local_norms, firsts, call_hashes = ranks.stack(mine).unbind(dim=1)
    return Measurement(
        norm=joint_norm(local_norms, norm_type) / scale,
        first_non_finite=firsts.min(),
        call_mismatch=_spread(call_hashes),
        shards=everything,
        loss_scale=scale,
    )


def _needs_each_norm(policy: Policy) -> bool:
    return policy.reproducible or policy.clip.max_growth is not None or policy.state_dtype == torch.int8


def measure_each(
    models: ModelSet,
    shards: Sequence[Shard],
    norm_type: float,
    flags: Sequence[bool] = (),
    *,
    alone: bool = False,
) -> EachNorm:
    """One collective, or two under `reproducible`. A tensor's norm does not depend on which others are measured."""
    ranks = _ranks(models, alone)
    grads, owned = [shard.shaped_grad for shard in shards], [alone or shard.owner for shard in shards]
    each = _only_owned(_local_norms(grads, norm_type, ranks.device), owned)
    call_hash, call_mismatch, flag_rows = models.take_call_hash(), None, None
    if ranks.size > 1:
        rows = ranks.stack(torch.cat([each, upload([call_hash, *flags], each.dtype, ranks.device)]))
        local_norms, call_hashes, flag_rows = rows.split_with_sizes([len(shards), 1, len(flags)], dim=1)
        each, call_mismatch = _norm_of_columns(local_norms, norm_type), _spread(call_hashes)

    if models.policy.reproducible and norm_type != math.inf:  # a largest element is exact as it is
        require_exact_norm(norm_type, ranks.device)
        sums = _only_owned(_exact_sums_of_squares(grads, rough=each.square()), owned)
        each = ranks.stack(sums).sum(dim=0).sqrt().where(each.isfinite(), each)
    # fp64's last bits depend on the sharding, so they are rounded away. A norm that would overflow keeps them.
    each = each.where(each > _FITS_FP32, each.float())
    return EachNorm(each, call_mismatch, flag_rows)


def _only_owned(norms: Tensor, owned: Sequence[bool]) -> Tensor:
    """Only a range's owner counts it. Another rank's copy adds zero, unless it is not finite: then it adds NaN."""
    return norms if all(owned) else norms * constant(tuple(owned), torch.bool, norms.device)


def _spread(values: Tensor) -> Tensor:
    least, largest = values.aminmax()
    return largest - least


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
    # Clearing the mantissa leaves the power of two below `rough`, and twice that lies above.
    ceilings = (rough.view(torch.int64) & _EXPONENT).view(torch.float64) * 2
    sums, left = fusion.sums_of_squares(grads, rough.device, ceilings)
    for i in left:
        if (grad := grads[i]) is not None:
            for chunk in grad.data.view(-1).split(_CPU_CHUNK if grad.is_cpu else _CHUNK):
                sums[i] += (chunk.double().square() + ceilings[i] - ceilings[i]).sum()
    return sums


def _norm_of_columns(rows: Tensor, norm_type: float) -> Tensor:
    """`joint_norm` of each column, in an order of additions that depends on the number of rows alone."""
    largest = rows.amax(dim=0)
    if norm_type == math.inf:
        return largest
    unit = largest.clamp(min=torch.finfo(rows.dtype).tiny)
    powers = (rows / unit) ** norm_type
    # Add the lower half of the rows to the upper, until one is left. `sum` would choose by the number of columns.
    while (half := len(powers) // 2) > 0:
        upper, lower, odd = powers.split_with_sizes([half, half, len(powers) % 2])
        powers = torch.cat([upper + lower, odd]) if len(powers) % 2 else upper + lower
    return powers[0] ** (1 / norm_type) * unit


def _ranks(models: ModelSet, alone: bool) -> Group:
    return Group(models.device) if alone else models.gradient_ranks


def _local_norms(grads: Sequence[Tensor | None], norm_type: float, device: torch.device) -> Tensor:
    """Each gradient's norm, in the widest dtype that the device has. That of an absent or empty one is zero."""
    dtype = _widest(device)
    if norm_type == 2 and dtype == torch.float64:
        sums, left = fusion.sums_of_squares(grads, device)
        norms = sums.sqrt()
    else:
        norms, left = torch.zeros(len(grads), dtype=dtype, device=device), list(range(len(grads)))
    if not left:
        return norms
    flat = {i: grad.data.view(-1) for i in left if (grad := grads[i]) is not None and grad.numel()}
    for storage in dict.fromkeys(grad.dtype for grad in flat.values()):  # a foreach kernel takes one dtype
        alike = {i: grad for i, grad in flat.items() if grad.dtype == storage}
        positions = upload(list(alike), torch.int64, device)
        norms.index_copy_(0, positions, torch.stack(_eager_norms(list(alike.values()), norm_type, dtype)))
    return norms


def _first_non_finite(norms: Tensor) -> Tensor:
    """The index of the first norm that is not finite, or else the last, where callers append a zero."""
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


def joint_norm_on_host(norms: Sequence[float], norm_type: float) -> float:
    """For norms that have been read. The result is rounded as `measure_each` rounds its own."""
    norm = norms[0] if len(norms) == 1 else numpy.linalg.norm(norms, norm_type)
    return float(numpy.float32(norm) if norm < _FITS_FP32 else norm)


@functools.cache
def _widest(device: torch.device) -> torch.dtype:
    try:
        probe = torch.full((2,), 1e200, dtype=torch.float64, device=device)
        return torch.float64 if probe.sum().item() == 2e200 else torch.float32  # some devices narrow silently
    except (RuntimeError, TypeError):
        return torch.float32
