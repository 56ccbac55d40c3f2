"""The optimizer that `wrap_optimizer` returns: unscale, check, clip, update."""

import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.averages import stock_averages
from precisionwrap.backends.base import Backend
from precisionwrap.clipping.clip import limit_of_step
from precisionwrap.errors import PolicyError, warn
from precisionwrap.gradients import request
from precisionwrap.gradients.early_use import Updater
from precisionwrap.internals import torch_private
from precisionwrap.model_libraries import torchao
from precisionwrap.optim import guards, schedulers, strays
from precisionwrap.optim.granularity import Granularity, granularity_of
from precisionwrap.optim.in_backward.step import EarlyStep, refuse_indivisible
from precisionwrap.optim.state import joint, layout, state_dicts
from precisionwrap.optim.step.driver import Outcome, Step
from precisionwrap.optim.step.growth import Growth
from precisionwrap.optim.step.roster import RosterKeeper
from precisionwrap.optim.step.stepper import Stepper
from precisionwrap.optim.step.stock import StockStepper
from precisionwrap.optim.step.verdict import read_verdict, refuse_parted_ranks, whole_batch
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.runtime.runtime import runtime_of
from precisionwrap.shards.shard import Shard

# One optimizer makes one decision about each of these, so its models must agree on them.
_SHARED_SETTINGS = ("clip", "loss_scale", "max_skipped_steps", "update_in_backward", "reproducible")


@dataclass(frozen=True)
class StepReport:
    grad_norm: float  # unscaled, before clipping
    skipped: bool
    loss_scale: float  # the one that this step's gradients carried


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
    together = ModelSet(map(runtime_of, models))
    _require_agreement(together)

    keeper = RosterKeeper(optimizers, together)
    steppers = keeper.current().steppers
    for stepper in steppers:
        guards.refuse_lost_decay(stepper.optimizer, stepper.models)
        if together.policy.update_in_backward:
            refuse_indivisible(stepper.optimizer)

    for stepper in steppers:
        _fit_state(stepper)
    together.share_scaler()
    for runtime in together:
        runtime.optimizers.update(dict.fromkeys(optimizers, True))
    if len(optimizers) > 1:
        schedulers.watch_momentum_cycles()
    return WrappedOptimizer(keeper)


def _require_agreement(models: ModelSet) -> None:
    for runtime in models:
        for name in _SHARED_SETTINGS:
            if getattr(runtime.policy, name) != getattr(models.policy, name):
                raise PolicyError(
                    f"The models' policies differ in {name}, but one optimizer makes one decision. "
                    "Make them agree, or wrap an optimizer for each model."
                )


def _fit_state(stepper: Stepper) -> None:
    """Make the state that an inner optimizer already has, and that it will make, suit the shards."""
    inner = stepper.optimizer
    was_wrapped = any(runtime.optimizers.get(inner) for runtime in stepper.models)
    if not was_wrapped and granularity_of(inner) is not Granularity.UNKNOWN:
        for shard in stepper.groups:
            layout.adopt(inner, shard)
    torchao.mend_moment_dtypes(inner)


class WrappedOptimizer(Optimizer):
    """Holds no groups or state of its own, so schedulers may be built on it or on the inner optimizer.

    Beside torch's interface, integrations and checkpoints use `optimizers`, `held_shards`, `scaled_loss`,
    `steps_parameters_directly`, `own_state` and `load_own_state`.
    """

    follows_policy = True  # so the guard against unwrapped optimizers lets it step

    def __init__(self, keeper: RosterKeeper) -> None:
        self.optimizers, self._models, self._keeper = keeper.optimizers, keeper.models, keeper
        self._policy = self._models.policy
        self._steps = 0  # that were not skipped
        self._skipped_in_a_row = 0
        self._backwards_to_check = strays.BACKWARDS_CHECKED
        limit = self._policy.clip.max_growth
        self._growth = None if limit is None else Growth(limit, self._models)
        self._early: EarlyStep | None = None
        self.last_step: StepReport | None = None
        self.defaults = dict(ChainMap(*(inner.defaults for inner in self.optimizers)))
        torch_private.init_optimizer_hooks(self)
        for inner in self.optimizers:
            vars(inner)[state_dicts.WRAPPER] = weakref.ref(self)
            if (loaded := vars(inner).pop(state_dicts.WRAPPER_STATE, None)) is not None:
                self.load_own_state(loaded)

    # What it holds

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        if len(self.optimizers) == 1:
            return self.optimizers[0].param_groups
        return [group for inner in self.optimizers for group in inner.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        """Lightning's fine-tuning callbacks set the groups when a run resumes."""
        if len(self.optimizers) > 1:
            raise PolicyError("This optimizer wraps several. Set param_groups on each of its `optimizers`.")
        self.optimizers[0].param_groups = groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        states = [inner.state for inner in self.optimizers]
        return states[0] if len(states) == 1 else dict(ChainMap(*map(dict, states)))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds to the last of the inner optimizers."""
        self.optimizers[-1].add_param_group(param_group)

    def held_shards(self) -> list[Shard]:
        """The trainable shards that the inner optimizers hold now, in the order of their groups."""
        return list(self._keeper.current().held)

    def steps_parameters_directly(self, inner: Optimizer) -> bool:
        """Whether this one of `optimizers` sees the parameters as they are stored, which on FSDP are shards."""
        return any(
            s.optimizer is inner and isinstance(s, StockStepper) for s in self._keeper.current().steppers
        )

    # Backward

    def backward(self, loss: Tensor, average: bool = True, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, under the policy's loss scale.

        With `average=False`, `loss` is this micro-batch's part of the whole step's loss, so gradients are
        summed over ranks.
        """
        if kwargs.get("inputs") is not None:
            for runtime in self._models:
                guards.refuse_backward_to_shards(kwargs["inputs"], runtime)
        # A graph that is kept will need the weights again, so then `step()` updates them.
        keeps_graph = kwargs.get("retain_graph") or kwargs.get("create_graph")
        if keeps_graph or not self._policy.update_in_backward:
            with self.scaled_loss(loss, average) as scaled:
                scaled.backward(**kwargs)
        else:
            with (
                self._begin_early_step().backward() as updaters,
                self.scaled_loss(loss, average, updaters) as scaled,
            ):
                scaled.backward(**kwargs)

    @contextmanager
    def scaled_loss(
        self, loss: Tensor, average: bool = True, updaters: Mapping[Backend, Updater] | None = None
    ) -> Iterator[Tensor]:
        """For a framework that calls backward itself: it does so inside this, on the tensor that this gives."""
        if self._backwards_to_check:
            self._backwards_to_check -= 1
            strays.check_loss(loss, is_scaled=self._policy.loss_scale is not None)
        for runtime in self._models:
            runtime.gradients.check_averaging(average)
            runtime.gradients.count_together("a backward")
        scale = self._models.scaler.take()
        factor = scale if average else scale * self._ranks_averaged_over()
        for runtime in self._models:
            runtime.gradients.expect(scale)
        with request.making(request.Request(scale, average, updaters or {})):
            yield loss if factor == 1 else loss.float() * factor

    def _ranks_averaged_over(self) -> int:
        """What the backends divide by, and a sum must make up for."""
        sizes = {1 if self._policy.reproducible else runtime.ranks.data.size for runtime in self._models}
        if len(sizes) > 1:
            raise PolicyError(
                "average=False needs the optimizer's models to be spread over the same number of ranks. "
                "Give them one mesh, or wrap an optimizer for each."
            )
        return sizes.pop()

    def _begin_early_step(self) -> EarlyStep:
        roster = self._keeper.current()
        self._models.refuse_while_applied("optimizer.backward(), which updates weights under this policy,")
        self._models.refuse_if_used_up(
            "A second optimizer.backward()",
            roster.held,
            "Put `with no_sync(model):` around all but a step's last micro-batch.",
        )
        self._drop_abandoned_step()
        self._early = EarlyStep(self._models, roster, self._growth)
        return self._early

    def _drop_abandoned_step(self) -> None:
        """Put away an early step that has updated nothing, or that a failed backward has left."""
        if self._early is not None and not self._early.is_pending:
            self._early.read_outcome()
            self._early = None

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._models.clearing(guards.params_of(self)):
            for inner in self.optimizers:
                inner.zero_grad(set_to_none)

    def _step(self) -> None:
        models, roster = self._models, self._keeper.current()
        stock_averages.mend_diffusers()
        models.refuse_while_applied("optimizer.step()")
        for runtime in models:
            guards.refuse_step_in_backward(runtime)
            guards.refuse_unscaled_backward(runtime)
        models.before_step()

        self._drop_abandoned_step()
        if (early := self._early) is not None:
            outcome, self._early = early.complete(), None
            self._conclude(outcome, list(early.held), loss_scale=1.0)
            return
        verdict = read_verdict(models, roster)
        self._conclude(verdict.outcome, list(roster.held), models.scaler.latest)
        if not verdict.outcome.skipped:
            batch = whole_batch(verdict, models, roster, limit_of_step(models, self.optimizers), self._growth)
            Step(models, roster).update(batch, is_whole=True)

    def _conclude(self, outcome: Outcome, shards: list[Shard], loss_scale: float) -> None:
        """Report a step and count it. An ordinary step does so before its update, which frees the gradients' sums."""
        self.last_step = StepReport(outcome.norm, outcome.skipped, loss_scale)
        self._models.mark_stepped(shards)
        for inner in self.optimizers:
            torch_private.mark_stepped(inner)
        self._models.scaler.update(outcome.skipped)
        if outcome.ranks_parted:
            refuse_parted_ranks(self._models)
        if outcome.not_finite:
            self._count_skip(outcome)
        else:
            self._skipped_in_a_row = 0
        if not outcome.skipped:
            self._steps += 1

    def _count_skip(self, outcome: Outcome) -> None:
        self._skipped_in_a_row += 1
        count, cause = self._skipped_in_a_row, f"the gradient of {outcome.not_finite} is not finite"
        if count > self._policy.max_skipped_steps:
            raise PolicyError(
                f"{count} steps in a row were skipped, and max_skipped_steps is {count - 1}: {cause}. "
                "`python -m precisionwrap doctor` finds the first module that overflows."
            )
        if self._policy.loss_scale is None:
            extent = "on every rank" if outcome.skipped else "for those tensors alone, on every rank"
            warn(f"Step {self._steps + 1} was skipped {extent}: {cause}.")

    # Saving and loading

    def own_state(self) -> dict[str, Any]:
        """What the inner optimizers' state lacks, in plain values: counts, the loss scale and running norms."""
        self._models.refuse_if_used_up("Saving the optimizer", self.held_shards(), "Save after step().")
        self._drop_abandoned_step()
        growth = {} if self._growth is None else {"running_norms": self._growth.state_dict()}
        return {
            "steps": self._steps,
            "skipped_in_a_row": self._skipped_in_a_row,
            "updates": max(runtime.updates for runtime in self._models),
            "loop_clips": any(runtime.gradients.loop_clips for runtime in self._models),
            "loss_scale": self._models.scaler.state_dict(),
            **growth,
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        """The reverse of `own_state`."""
        self._steps, self._skipped_in_a_row = state["steps"], state["skipped_in_a_row"]
        updates = state.get("updates", state["steps"])
        for runtime in self._models:
            # The state of an optimizer that never stepped is loaded to start afresh, not to go back in time.
            runtime.updates = updates if state["steps"] else max(updates, runtime.updates)
            runtime.gradients.loop_clips |= state.get("loop_clips", False)
        self._models.scaler.load_state_dict(state["loss_scale"])
        if self._growth is not None:
            self._growth.load_state_dict(state.get("running_norms", []))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which says what it covers. `save_checkpoint` writes one that loads anywhere."""
        return joint.join([inner.state_dict() for inner in self.optimizers])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own state, or a whole one. The model's weights may be loaded before or after."""
        for inner, own in zip(self.optimizers, joint.split(state_dict, self.optimizers), strict=True):
            inner.load_state_dict(own)
        if (format_2 := state_dict.get(state_dicts.RECORD)) is not None:
            self.load_own_state(format_2)
            joint.offer_format_2_hidden_bits(format_2["hidden"], self._models)
