"""The optimizer that `wrap_optimizer` returns: unscale, check, clip, update."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.backends import Backend, lockstep
from precisionwrap.base import torch_private
from precisionwrap.errors import PolicyError, some, warn
from precisionwrap.libraries import torchao
from precisionwrap.optim import guards
from precisionwrap.optim.clip import EPSILON
from precisionwrap.optim.early import EarlyStep
from precisionwrap.optim.growth import Growth
from precisionwrap.optim.moment_range import MomentRange
from precisionwrap.optim.norm import measure, upload
from precisionwrap.optim.parts import Part, find_parts
from precisionwrap.runtime import request
from precisionwrap.runtime.early import Updater
from precisionwrap.runtime.gradients import Gradients, Measurement
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard

Gates = dict[Shard, Tensor]
_RANKS_PARTED = (
    f"Ranks called different units in this step, which mixes up sharded weights. {lockstep.WAY_OUT}"
)


@dataclass(frozen=True)
class StepReport:
    grad_norm: float  # unscaled, before clipping
    skipped: bool
    loss_scale: float  # the one that this step's gradients carried


def _combine(norms: Sequence[float], norm_type: float) -> float:
    norm = norms[0] if len(norms) == 1 else numpy.linalg.norm(norms, norm_type)
    # Rounded to fp32, where it fits: fp64's last bits depend on the sharding.
    return float(numpy.float32(norm) if norm < 1e38 else norm)


def wrap_optimizer(
    optimizer: Optimizer | Sequence[Optimizer], model: nn.Module | Sequence[nn.Module]
) -> "WrappedOptimizer":
    """An optimizer whose `step()` unscales, checks, clips and updates as the model's policy says.

    Either argument may be a list: there is one scale, norm and skip decision, over the parameters held.
    """
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    models = list(model) if isinstance(model, Sequence) else [model]
    for inner in optimizers:
        if not isinstance(inner, Optimizer) or isinstance(inner, WrappedOptimizer | torch.optim.LBFGS):
            raise PolicyError(
                f"optimizer is a {type(inner).__name__}. Pass a torch optimizer that is not wrapped yet, "
                "and whose step needs no closure."
            )
    if not optimizers or not models:
        raise PolicyError("wrap_optimizer was given an empty list. Pass an optimizer and a wrapped model.")
    return WrappedOptimizer(optimizers, list(dict.fromkeys(map(runtime_of, models))))


class WrappedOptimizer(Optimizer):
    """Holds no groups or state of its own, so schedulers may be built on it or on the inner optimizer."""

    _follows_policy = True

    def __init__(self, optimizers: list[Optimizer], runtimes: list[Runtime]) -> None:
        self.optimizers, self._runtimes = optimizers, runtimes
        self._policy = runtimes[0].policy
        self._counts = {"steps": 0, "skipped_in_a_row": 0}
        self._homes = {
            id(shard.param): (runtime, shard) for runtime in runtimes for shard in runtime.shards()
        }
        self._moment_range = MomentRange()
        limit = self._policy.clip.max_growth
        self._growth = None if limit is None else Growth(limit, runtimes)
        self._early: EarlyStep | None = None
        self.last_step: StepReport | None = None
        self.defaults = dict(ChainMap(*(inner.defaults for inner in optimizers)))
        torch_private.init_optimizer_hooks(self)
        for runtime in runtimes:
            for name in ("clip", "loss_scale", "max_skipped_steps", "update_in_backward", "reproducible"):
                if getattr(runtime.policy, name) != getattr(self._policy, name):
                    raise PolicyError(
                        f"The models' policies differ in {name}, but one optimizer makes one decision. "
                        "Make them agree, or wrap an optimizer for each model."
                    )
        self._parts()
        for inner in optimizers:
            torchao.mend_moment_dtypes(inner)
        for runtime in runtimes:
            runtime.scaler = runtimes[0].scaler

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        if len(self.optimizers) == 1:
            return self.optimizers[0].param_groups
        return [group for inner in self.optimizers for group in inner.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        states = [inner.state for inner in self.optimizers]
        return states[0] if len(states) == 1 else dict(ChainMap(*map(dict, states)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds to the last of the inner optimizers."""
        self.optimizers[-1].add_param_group(param_group)

    def backward(self, loss: Tensor, average: bool = True, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, under the policy's loss scale.

        With `average=False`, `loss` is this micro-batch's part of the whole step's loss, so gradients are
        summed over ranks.
        """
        if kwargs.get("inputs") is not None:
            for runtime in self._runtimes:
                guards.refuse_backward_to_shards(kwargs["inputs"], runtime)
        if not self._policy.update_in_backward:
            with self._scaled(loss, average) as scaled:
                scaled.backward(**kwargs)
            return
        early = self._begin_early_step()
        updaters = {r.backend: Updater(early.held, partial(early.update, r)) for r in self._runtimes}
        try:
            with self._scaled(loss, average, updaters) as scaled:
                scaled.backward(**kwargs)
            for runtime in self._runtimes:
                runtime.gradients.early.use_the_rest()
        except BaseException as error:
            for runtime in self._runtimes:
                runtime.gradients.early.interrupt(error)
            raise

    def _begin_early_step(self) -> EarlyStep:
        parts = self._parts()
        for runtime in self._runtimes:
            runtime.refuse_while_applied("optimizer.backward(), which updates weights under this policy,")
            runtime.gradients.early.refuse(
                "A second optimizer.backward()",
                (shard for part in parts for shard in part.shards),
                "Put `with no_sync(model):` around all but a step's last micro-batch.",
            )
        self._pending_early_step()
        self._early = EarlyStep(self._runtimes, parts, self._growth, self._counts["steps"] + 1)
        return self._early

    def _pending_early_step(self) -> EarlyStep | None:
        """The step that backward has begun, if it has. One that a failed backward left is put away."""
        if self._early is not None and not self._early.is_pending:
            self._early.finish()
            self._early = None
        return self._early

    @contextmanager
    def _scaled(
        self, loss: Tensor, average: bool = True, updaters: Mapping[Backend, Updater] | None = None
    ) -> Iterator[Tensor]:
        """For a framework that calls backward itself: it does so inside this, on the tensor that this gives."""
        for runtime in self._runtimes:
            runtime.gradients.check_averaging(average)
        scale = self._runtimes[0].scaler.take()
        factor = scale if average else scale * self._ranks_averaged_over()
        for runtime in self._runtimes:
            runtime.gradients.expect(scale)
        with request.making(request.Request(scale, average, updaters or {})):
            yield loss if factor == 1 else loss.float() * factor

    def _ranks_averaged_over(self) -> int:
        """What the backends divide by, and a sum must make up for."""
        sizes = {1 if self._policy.reproducible else runtime.world.size for runtime in self._runtimes}
        if len(sizes) > 1:
            raise PolicyError(
                "average=False needs the optimizer's models to be spread over the same number of ranks. "
                "Give them one mesh, or wrap an optimizer for each."
            )
        return sizes.pop()

    def _held(self) -> list[Shard]:
        return [shard for part in self._parts() for shard in part.shards]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        held = {id(param) for inner in self.optimizers for param in guards.params_of(inner)}
        with ExitStack() as stack:
            for runtime in self._runtimes:
                stack.enter_context(
                    runtime.gradients.clearing([s for s in runtime.shards() if id(s.param) in held])
                )
            for inner in self.optimizers:
                inner.zero_grad(set_to_none)

    def _step(self) -> None:
        parts = self._parts()
        shards = [shard for part in parts for shard in part.shards]
        for runtime in self._runtimes:
            runtime.refuse_while_applied("optimizer.step()")
            guards.refuse_step_in_backward(runtime)
            guards.refuse_unscaled_backward(runtime)
            runtime.finalize()

        if early := self._pending_early_step():
            self._finish_early_step(early, parts)
            return

        measurements = self._measure(shards)
        self.last_step, culprit = self._read(measurements)
        gates = None
        if not self.last_step.skipped:
            self._check_range(shards, self.last_step.grad_norm)
            gates = self._gates(shards, measurements, self.last_step.grad_norm)
        factors = self._factors(shards, self.last_step.grad_norm)
        self._note_step(shards, self.last_step.skipped)
        if self.last_step.skipped:
            self._skip(culprit)
            return
        self._counts = {"steps": self._counts["steps"] + 1, "skipped_in_a_row": 0}
        for part in parts:
            part.step({shard: factors[shard] for shard in part.shards}, self._counts["steps"], gates)

    def _finish_early_step(self, early: EarlyStep, parts: list[Part]) -> None:
        with ExitStack() as hooks:
            for part in parts:
                hooks.enter_context(part.stepping())
            early.refuse_changed_options()
            for runtime in self._runtimes:
                runtime.gradients.early.refuse_new_gradients(early.held)
            for runtime in self._runtimes:
                used_up = runtime.gradients.early.used_up
                if rest := [s for s in runtime.gradients.trainable if s in early.held and s not in used_up]:
                    early.update(runtime, rest)
            outcome, self._early = early.finish(), None

        shards = list(early.held)
        skipped = len(outcome.not_finite) == len(shards)
        self._note_step(shards, skipped)
        if outcome.ranks_parted:
            raise PolicyError(_RANKS_PARTED)
        self.last_step = StepReport(_combine(outcome.norms, self._policy.clip.norm_type), skipped, 1.0)
        if not outcome.not_finite:
            self._check_range(shards, self.last_step.grad_norm)
            self._counts = {"steps": self._counts["steps"] + 1, "skipped_in_a_row": 0}
            return
        try:
            self._skip(some(shard.name for shard in outcome.not_finite), partly=not skipped)
        finally:
            self._counts["steps"] += not skipped

    def _measure(self, shards: list[Shard]) -> list[Measurement]:
        norm_type = self._policy.clip.norm_type
        # Gradients that clip_grad_norm_ has clipped are not measured again.
        earlier = {shard: self._gradients_of(shard).clipping_of(shard) for shard in shards}
        measurements = [measurement for measurement in dict.fromkeys(earlier.values()) if measurement]
        rest = {shard for shard, measurement in earlier.items() if measurement is None}
        if rest or not measurements:
            measurements.append(measure(self._runtimes, rest, norm_type))
        return measurements

    def _read(self, measurements: list[Measurement]) -> tuple[StepReport, str | None]:
        """The step's one read from the device. Also returns the name of a gradient that is not finite."""
        rows = [torch.stack([m.norm, m.first_non_finite, m.call_mismatch]) for m in measurements]
        norms, indices, mismatches = zip(*torch.stack(rows).tolist(), strict=True)
        if any(mismatches):
            raise PolicyError(_RANKS_PARTED)
        culprits = (
            m.shards[int(i)].name for m, i in zip(measurements, indices, strict=True) if i < len(m.shards)
        )
        norm = _combine(norms, self._policy.clip.norm_type)
        report = StepReport(norm, not math.isfinite(norm), self._runtimes[0].scaler.latest)
        return report, next(culprits, None)

    def _gates(self, shards: list[Shard], measurements: list[Measurement], norm: float) -> Gates | None:
        """`max_growth`'s factor for each gradient, which applies after clipping by the global norm."""
        if self._growth is None or not shards:
            return None
        measured = measurements[-1]
        if any(self._gradients_of(shard).clipping_of(shard) for shard in shards):  # their norms have changed
            measured = measure(self._runtimes, set(shards), self._policy.clip.norm_type)
        assert measured.each is not None
        factors = self._factors(shards, norm)
        shrink = [factors[shard] * measured.loss_scale for shard in measured.shards]
        norms = measured.each * upload(shrink, measured.each.dtype, measured.each.device)
        return dict(zip(measured.shards, self._growth.bound(measured.shards, norms).unbind(), strict=True))

    def _factors(self, shards: list[Shard], norm: float) -> dict[Shard, float]:
        """For each gradient, the one number that both unscales and clips it."""
        shrink = min(1.0, (self._policy.clip.max_norm or math.inf) / (norm + EPSILON))
        factors = {}
        for shard in shards:
            gradients = self._gradients_of(shard)
            factors[shard] = (1.0 if gradients.clipping_of(shard) else shrink) / gradients.scale_of(shard)
        return factors

    def _check_range(self, shards: list[Shard], norm: float) -> None:
        if all(runtime.policy.state_dtype != torch.int8 for runtime in self._runtimes):
            return
        clip = self._policy.clip
        by_hand = any(self._gradients_of(shard).clipping_of(shard) for shard in shards)
        clipped = norm if by_hand else min(norm, clip.max_norm or math.inf)
        self._moment_range.check(shards, clipped, clip.norm_type, by_hand)

    def _note_step(self, shards: list[Shard], skipped: bool) -> None:
        for runtime in self._runtimes:
            runtime.gradients.mark_stepped(shards)
        for inner in self.optimizers:
            torch_private.mark_stepped(inner)
        self._runtimes[0].scaler.update(skipped)

    def _gradients_of(self, shard: Shard) -> Gradients:
        return self._homes[id(shard.param)][0].gradients

    def _skip(self, culprit: str | None, partly: bool = False) -> None:
        self._counts["skipped_in_a_row"] += 1
        count = self._counts["skipped_in_a_row"]
        cause = f"the gradient of {culprit or 'the model'} is not finite"
        if count > self._policy.max_skipped_steps:
            raise PolicyError(
                f"{count} steps in a row were skipped, and max_skipped_steps is {count - 1}: {cause}. "
                "`python -m precisionwrap doctor` finds the first module that overflows."
            )
        if self._policy.loss_scale is None:
            extent = "for those tensors alone, on every rank" if partly else "on every rank"
            warn(f"Step {self._counts['steps'] + 1} was skipped {extent}: {cause}.")

    def _parts(self) -> list[Part]:
        return find_parts(self.optimizers, self._homes, self._runtimes[0])

    def own_state(self) -> dict[str, Any]:
        for runtime in self._runtimes:
            runtime.gradients.early.refuse("Saving the optimizer", self._held(), "Save after step().")
        self._pending_early_step()
        growth = {} if self._growth is None else {"running_norms": self._growth.state_dict()}
        return {**self._counts, "loss_scale": self._runtimes[0].scaler.state_dict(), **growth}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self._counts = {name: state[name] for name in self._counts}
        self._runtimes[0].scaler.load_state_dict(state["loss_scale"])
        if self._growth is not None:
            self._growth.load_state_dict(state.get("running_norms", []))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, for the same layout. `save_checkpoint` writes one that loads anywhere."""
        hidden = {
            i: shard.hidden for i, (_, shard) in enumerate(self._homes.values()) if shard.hidden is not None
        }
        inner = [optimizer.state_dict() for optimizer in self.optimizers]
        return {**inner[0], "precisionwrap": {**self.own_state(), "hidden": hidden, "others": inner[1:]}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model's weights first: that resets master24's hidden bits, and this restores them."""
        first = dict(state_dict)
        ours = first.pop("precisionwrap", None)
        saved = [first, *(ours["others"] if ours else [])]
        if len(saved) != len(self.optimizers):
            raise PolicyError(
                f"The state is of {len(saved)} optimizers, but this one wraps {len(self.optimizers)}."
            )
        for part, state in zip(self._parts(), saved, strict=True):
            part.load_state_dict(state)
        if ours:
            self.load_own_state(ours)
            for index, (_, shard) in enumerate(self._homes.values()):
                if shard.hidden is not None and index in ours["hidden"]:
                    shard.hidden.copy_(ours["hidden"][index])
