"""`update_in_backward`: the optimizer's side of a step that is taken a few tensors at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precisionwrap.backends.base import Backend
from precisionwrap.clipping.norm import joint_norm_on_host, measure_each
from precisionwrap.codegen import fusion
from precisionwrap.errors import PolicyError, some
from precisionwrap.gradients.early_use import Updater, refuse_stale_graph
from precisionwrap.gradients.usage import active_anywhere
from precisionwrap.internals import torch_private
from precisionwrap.numerics import gates
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.optim.step.driver import Outcome, Step
from precisionwrap.optim.step.growth import Growth
from precisionwrap.optim.step.roster import Roster
from precisionwrap.optim.step.stepper import Batch
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


def refuse_indivisible(optimizer: torch.optim.Optimizer) -> None:
    if granularity_of(optimizer) is Granularity.UNKNOWN:
        raise PolicyError(
            f"{type(optimizer).__name__} may need all gradients at once, but update_in_backward steps a "
            "few tensors at a time. Turn that off, or set `optimizer.per_tensor = True` if each tensor's "
            "update depends on that tensor alone."
        )


class EarlyStep:
    """One step, from the start of its last backward until `step()`. Only `read_outcome` is a host sync.

    Backward calls `update` for each unit that it has left for good. With no verdict on the whole gradient, each
    tensor is judged by its own norm: a gate bounds it, or skips it if that norm is not finite.
    """

    def __init__(self, models: ModelSet, roster: Roster, growth: Growth | None) -> None:
        self._models, self._roster, self._growth = models, roster, growth
        self.held = roster.held
        self._step = Step(models, roster)
        self._options = self._current_options()
        self._updated: list[Shard] = []
        self._norms: list[Tensor] = []  # of `_updated`, batch by batch
        self._call_mismatch: Tensor | None = None  # summed over the batches, if there are several ranks

    @property
    def is_pending(self) -> bool:
        """False if it has updated nothing, or if `zero_grad()` has given it up after a failed backward."""
        return any(not self.held.keys().isdisjoint(r.gradients.early.used_up) for r in self._models)

    @contextmanager
    def backward(self) -> Iterator[dict[Backend, Updater]]:
        """Around the optimizer's backward, which is to hand each model's gradients to what this yields."""
        try:
            yield {r.backend: Updater(self.held, partial(self.update, r)) for r in self._models}
            for runtime in self._models:
                runtime.gradients.early.use_the_rest()
        except BaseException as error:
            for runtime in self._models:
                runtime.gradients.early.interrupt()
            refuse_stale_graph(error)
            raise

    def update(self, runtime: Runtime, shards: list[Shard]) -> Tensor:
        """Update some tensors of one model, whose gradients are final. Returns their norms.

        Collective. The caller turns autograd off.
        """
        runtime.gradients.rescale(shards, 1.0)
        norms, mismatch = _measure(runtime, shards)
        if mismatch is not None:
            self._call_mismatch = mismatch if self._call_mismatch is None else self._call_mismatch + mismatch
        trusted = norms
        if self._call_mismatch is not None:  # mixed-up weights must update nothing
            trusted = norms.where(self._call_mismatch == 0, math.nan)
        self._updated += shards
        self._norms.append(trusted)
        if self._growth is None:
            gated = fusion.per_element(gates.skip, trusted)
        else:
            gated = self._growth.bound(shards, trusted, self._roster, may_skip=True)
        self._step.update(Batch(dict.fromkeys(shards, 1.0), *gated))
        return norms

    def complete(self) -> Outcome:
        """What is left for `step()`: the tensors of any model that backward did not reach, and the step hooks."""
        with self._step.hooks():
            self._refuse_changed_options()
            for runtime in self._models:
                runtime.gradients.early.refuse_new_gradients(self.held)
            for runtime in self._models:
                used_up = runtime.gradients.early.used_up
                if rest := [s for s in runtime.gradients.trainable if s in self.held and s not in used_up]:
                    self.update(runtime, rest)
            return self.read_outcome()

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
    def read_outcome(self) -> Outcome:
        """Read what became of the updates, and undo what the host noted of those that were skipped. Once only."""
        updated, self._updated = self._updated, []
        if not updated:
            return Outcome(0.0, skipped=False, not_finite=None)
        mismatch = self._norms[0].new_zeros(()) if self._call_mismatch is None else self._call_mismatch
        *norms, have_parted = torch.cat([*self._norms, mismatch[None]]).tolist()
        skipped = [shard for shard, norm in zip(updated, norms, strict=True) if not math.isfinite(norm)]
        for stepper in self._roster.steppers:
            stepper.take_back(shard for shard in skipped if shard in stepper.groups)
        moved = any(0 < norm < math.inf for norm in norms)
        return Outcome(
            joint_norm_on_host(norms, self._models.policy.clip.norm_type),
            skipped=bool(skipped) and not moved,
            not_finite=some(shard.name for shard in skipped) or None,
            ranks_parted=bool(have_parted),
        )

    def _current_options(self) -> dict[tuple[int, str], Any]:
        groups = [group for stepper in self._roster.steppers for group in stepper.optimizer.param_groups]
        return {(i, name): _comparable(name, group[name]) for i, group in enumerate(groups) for name in group}


def _measure(runtime: Runtime, shards: list[Shard]) -> tuple[Tensor, Tensor | None]:
    """Each gradient's norm, and the ranks' call mismatch. A weight that no rank has used loses its gradient."""
    # Within backward, FSDP has left zeros for such a weight. Flags that travel with the norms tell which those are.
    in_doubt = runtime.backend.is_sharded and torch_private.in_backward()
    here = runtime.gradients.usage.active_here(shards) if in_doubt else []
    norms, mismatch, flags = measure_each(ModelSet([runtime]), shards, runtime.policy.clip.norm_type, here)
    active = here if flags is None or all(here) else active_anywhere(here, flags.any(dim=0))
    for shard, is_active in zip(shards, active, strict=False):
        if not is_active or not shard.param.numel():
            shard.param.grad = None
    return norms, mismatch


def _comparable(name: str, value: Any) -> Any:
    """An option, in a form that shows a change with no read from the device."""
    if name == "params":
        return [id(param) for param in value]
    if isinstance(value, list | tuple):
        return [_comparable("", item) for item in value]
    return (id(value), torch_private.version(value)) if isinstance(value, Tensor) else value
