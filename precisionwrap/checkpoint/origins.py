"""A sample of each weight as training found it, by which an export tells what its dtype costs."""

from typing import Any

import torch
from torch import Tensor

from precisionwrap.errors import warn
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import sample_positions


def gather_origins(runtime: Runtime) -> dict[str, Any]:
    """By name, each trainable weight's sample, and the dtype that the weight was dithered in. Collective."""
    mine = {}
    for shard in runtime.shards():
        if shard.origin is not None and shard.owner:
            positions = sample_positions(shard.plan.numel)
            here = (positions >= shard.start) & (positions < shard.stop)
            if here.any():
                mine[shard.name] = (here.nonzero().flatten().tolist(), shard.origin[here].tolist())
    parts = runtime.world.gather(mine)
    origins = {}
    for shard in runtime.shards():
        if shard.origin is not None:
            values, plan = torch.zeros_like(shard.origin), shard.plan
            for indices, numbers in (part[shard.name] for part in parts if shard.name in part):
                values[indices] = torch.tensor(numbers)
            dithered = dtype_name(plan.original_dtype) if plan.dithered else None
            if runtime.applied_average and plan.storage != torch.float32 and not plan.hidden_bits:
                dithered = dtype_name(plan.storage)  # the average was rounded with noise, to the same effect
            origins[shard.name] = {"values": values, "dithered": dithered}
    return origins


class LostMovement:
    """How much of the weights' movement an export rounds back, by the sum of squares."""

    def __init__(self, origins: dict[str, Any]) -> None:
        self._origins = origins
        # By name and place in the sample, since an export may read an element twice.
        self._moved = {name: torch.zeros(len(origin["values"])) for name, origin in origins.items()}
        self._lost = {name: torch.zeros_like(moved) for name, moved in self._moved.items()}

    def note(self, name: str, numel: int, start: int, exact: Tensor, rounded: Tensor) -> None:
        """`exact` and `rounded` are a range from `start` on of a weight that has `numel` elements."""
        if name not in self._origins:
            return
        origin, positions = self._origins[name], sample_positions(numel) - start
        inside = (positions >= 0) & (positions < len(exact))
        here, before = positions[inside].to(exact.device), origin["values"][inside]
        moved = (exact[here].float().cpu() - before).square()
        self._moved[name][inside] = moved
        # Of dithered weights, just the right share crosses to the next value of the dtype.
        if origin["dithered"] != dtype_name(rounded.dtype):
            self._lost[name][inside] = moved * (rounded[here].cpu() == before.to(rounded.dtype))

    def warn_if_most(self) -> None:
        moved = sum(squares.sum().item() for squares in self._moved.values())
        lost = sum(squares.sum().item() for squares in self._lost.values())
        if lost > moved / 2:
            warn(
                f"This export rounds {lost / moved:.0%} of the fine-tune away: those weights round "
                "to the values that they started from. Export with dtype float32."
            )
