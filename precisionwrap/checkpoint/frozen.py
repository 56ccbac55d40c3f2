"""Recognising the frozen weights that a checkpoint leaves out, or holds packed. Adapters mean nothing on other ones."""

from typing import Any

import torch
from torch import Tensor

from precisionwrap.errors import CheckpointError, some
from precisionwrap.numerics.noise import chunks
from precisionwrap.packed.formats import RUN
from precisionwrap.packed.store import Runs, Store
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy.fields import dtype_name
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import SAMPLE_SIZE, Shard, sample_positions

_CHUNK = 1 << 22  # elements at a time, which bounds the temporaries
_AS_INTEGER = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Another policy may store the same weights in a 16-bit dtype. These allow for either one's rounding.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2**-7, 2**-24


def fingerprints(runtime: Runtime, names: set[str], world: Group) -> dict[str, dict[str, Any]]:
    """For each of these weights, its dtype, the sum of its bits and a sample. The same on any layout. Collective."""
    shards = [shard for shard in runtime.shards() if shard.name in names and not shard.plan.opaque]
    if not shards:
        return {}
    sums = torch.zeros(len(shards), dtype=torch.int64, device=world.device)
    samples = torch.zeros(len(shards), SAMPLE_SIZE, device=world.device)
    for index, shard in enumerate(shards):
        if shard.plan.packed:
            if runtime.ranks.replicas.rank == 0:
                _add_packed_part(runtime.packed.store_of(shard.plan), shard.plan, sums[index], samples[index])
        elif shard.owner:
            _add_part(shard, sums[index], samples[index])
    if world.size > 1:
        for part in (sums, samples):
            torch.distributed.all_reduce(part, group=world.group)
    return {
        shard.name: {
            "dtype": shard.plan.packed or dtype_name(shard.plan.storage),
            "sum": total,
            "sample": sample,
        }
        for shard, total, sample in zip(shards, sums.tolist(), samples.cpu(), strict=True)
    }


def _add_part(shard: Shard, total: Tensor, sample: Tensor) -> None:
    local = shard.local
    for start, stop in chunks(0, len(local), _CHUNK):
        total += local[start:stop].view(_AS_INTEGER[min(local.itemsize, 8)]).sum(dtype=torch.int64)
    positions = sample_positions(shard.plan.numel)
    (places,) = ((positions >= shard.start) & (positions < shard.stop)).nonzero(as_tuple=True)
    if local.is_floating_point() and local.itemsize > 1:
        sample[places.to(local.device)] = local[(positions[places] - shard.start).to(local.device)].float()


def _add_packed_part(store: Store, plan: TensorPlan, total: Tensor, sample: Tensor) -> None:
    """Scales count in fp32, so the same values give the same sum from a file of any dtype."""
    for part in store.own_chunks(plan):
        for bits in (part.codes, part.scales.float()):
            total += bits.view(torch.int32).sum(dtype=torch.int64)
    own, positions = store.own(plan), sample_positions(plan.numel).to(sample.device)
    (places,) = ((positions >= own.start) & (positions < own.stop)).nonzero(as_tuple=True)
    rows, columns = positions[places] // RUN - own.first, positions[places] % RUN
    runs = store.dequantised(Runs(0, own.codes[rows], own.scales[rows])).view(-1, RUN)
    sample[places] = runs.gather(1, columns[:, None]).view(-1).float()


def require_same(runtime: Runtime, saved: dict[str, dict[str, Any]], path: object) -> None:
    """Raise on every rank unless the model has the weights of these fingerprints. Collective."""
    changed = [
        name
        for name, now in fingerprints(runtime, set(saved), runtime.ranks.all).items()
        if not _agree(now, saved[name])
    ]
    if changed:
        raise CheckpointError(
            f"{path} was trained on other frozen weights: {some(changed, 3)} changed since. Load the base "
            "model that it was saved with. To move adapters to another base, export them and load that with peft."
        )


def _agree(now: dict[str, Any], then: dict[str, Any]) -> bool:
    if now["dtype"] == then["dtype"] and now["sum"] != then["sum"]:
        return False
    return torch.allclose(
        now["sample"], then["sample"], _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING, equal_nan=True
    )
