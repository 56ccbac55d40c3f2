"""`update_in_backward`: the optimizer's side of a step that is taken a few tensors at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precisionwrap.clipping.norm import measure_each
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.usage import active_anywhere
from precisionwrap.internals import torch_private
from precisionwrap.optim.parts import Part
from precisionwrap.optim.step.growth import Growth
from precisionwrap.runtime.runtime import Runtime, count_update
from precisionwrap.shards.shard import Shard


class Outcome(NamedTuple):
    norms: list[float]  # of each tensor's gradient, before it was bounded
    not_finite: list[Shard]  # these have stayed as they were
    skipped: bool  # whether that holds for all that had a gradient
    ranks_parted: bool  # whether ranks called different units


def require_pieces(parts: Sequence[Part]) -> None:
    for part in parts:
        if not part.steps_in_pieces:
            raise PolicyError(
                f"{type(part.optimizer).__name__} may need all gradients at once, but update_in_backward steps a "
                "few tensors at a time. Turn that off, or set `optimizer.per_tensor = True` if each tensor's "
                "update depends on that tensor alone."
            )


class EarlyStep:
    """One step, from the start of its last backward until `finish`. Only `finish` reads from the device."""

    def __init__(self, runtimes: Sequence[Runtime], parts: Sequence[Part], growth: Growth | None) -> None:
        self._runtimes, self._parts, self._growth = runtimes, parts, growth
        self._count: int | None = None  # taken at the first update, which only a step's last backward makes
        self.held = {shard: part for part in parts for shard in part.shards}
        self._options = self._current_options()
        self._updated: list[Shard] = []
        self._norms: list[Tensor] = []
        self._call_mismatch: Tensor | None = None

    @property
    def is_pending(self) -> bool:
        """False if it has updated nothing, or if `zero_grad()` has given it up after a failed backward."""
        return any(not self.held.keys().isdisjoint(r.gradients.early.used_up) for r in self._runtimes)

    @torch.no_grad()
    def update(self, runtime: Runtime, shards: list[Shard]) -> Tensor:
        """Update some tensors of one model, whose gradients are final. Returns their norms. Collective."""
        runtime.gradients.rescale(shards, 1.0)
        # Within backward, FSDP has left zeros for a weight that no rank used. The flags tell which those are.
        in_doubt = runtime.backend.is_sharded and torch_private.in_backward()
        here = runtime.gradients.usage.active_here(shards) if in_doubt else []
        norms, mismatch, flags = measure_each([runtime], shards, runtime.policy.clip.norm_type, here)
        for shard, is_active in zip(shards, active_anywhere(here, flags), strict=False):
            if not is_active or not shard.param.numel():
                shard.param.grad = None
        self._call_mismatch = mismatch if self._call_mismatch is None else self._call_mismatch + mismatch
        trusted = norms.where(self._call_mismatch == 0, math.nan)  # mixed-up weights must update nothing
        factors = torch.ones_like(norms)
        if self._growth is not None:
            factors = self._growth.bound(shards, trusted, [self.held[shard].optimizer for shard in shards])
        factors = factors.float().where(trusted.isfinite(), math.nan)
        gates = dict(zip(shards, factors.unbind(), strict=True))
        bounded = dict(zip(shards, (trusted * factors).unbind(), strict=True))

        if self._count is None:
            self._count = count_update(self._runtimes)
        runtime.backend.note_change([shard for shard in shards if shard.may_have_gradient])
        self._updated += shards
        self._norms.append(trusted)
        for part in self._parts:
            if own := {shard: 1.0 for shard in shards if self.held[shard] is part}:
                part.update(own, self._count, {shard: gates[shard] for shard in own}, bounded)
        return norms

    def update_the_rest(self) -> None:
        """The tensors of any model that the backward did not reach. First, refuse what has come too late."""
        self._refuse_changed_options()
        for runtime in self._runtimes:
            runtime.gradients.early.refuse_new_gradients(self.held)
        for runtime in self._runtimes:
            used_up = runtime.gradients.early.used_up
            if rest := [s for s in runtime.gradients.trainable if s in self.held and s not in used_up]:
                self.update(runtime, rest)

    def _refuse_changed_options(self) -> None:
        before, now = self._options, self._current_options()
        changed = [name for _, name in before.keys() ^ now.keys()]
        changed += [name for (i, name), value in now.items() if before.get((i, name), value) != value]
        if changed:
            raise PolicyError(
                f"A group's {changed[0]} changed between backward and step(), but under update_in_backward the "
                "weights have been updated by then. Set the rate and other options before backward, and step a "
                "scheduler after step()."
            )

    @torch.no_grad()
    def finish(self) -> Outcome:
        """Read what became of the updates, and undo what the host noted of those that were skipped."""
        if self._call_mismatch is None:
            return Outcome([], [], False, False)
        *norms, mismatch = torch.cat([*self._norms, self._call_mismatch[None]]).tolist()
        skipped = [shard for shard, norm in zip(self._updated, norms, strict=True) if not math.isfinite(norm)]
        for part in self._parts:
            if own := [shard for shard in skipped if self.held[shard] is part]:
                part.take_back(own)
        moved = any(0 < norm < math.inf for norm in norms)
        return Outcome(norms, skipped, bool(skipped) and not moved, bool(mismatch))

    def _current_options(self) -> dict[tuple[int, str], Any]:
        groups = [group for part in self._parts for group in part.optimizer.param_groups]
        return {(i, name): _comparable(name, group[name]) for i, group in enumerate(groups) for name in group}


def _comparable(name: str, value: Any) -> Any:
    """An option, in a form that shows a change with no read from the device."""
    if name == "params":
        return [id(param) for param in value]
    if isinstance(value, list | tuple):
        return [_comparable("", item) for item in value]
    return (id(value), torch_private.version(value)) if isinstance(value, Tensor) else value
