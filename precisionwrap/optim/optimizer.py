"""The optimizer that `wrap_optimizer` returns: unscale, check, clip, update."""

import math
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.averages import stock_averages
from precisionwrap.backends import Backend
from precisionwrap.clipping.clip import limit_of_step
from precisionwrap.errors import PolicyError, some, warn
from precisionwrap.gradients import request
from precisionwrap.gradients.early_use import Updater, refuse_stale_graph
from precisionwrap.internals import torch_private
from precisionwrap.model_libraries import torchao
from precisionwrap.optim import guards, schedulers
from precisionwrap.optim.in_backward.step import EarlyStep, require_pieces
from precisionwrap.optim.parts import Part, find_parts
from precisionwrap.optim.state import state_dicts
from precisionwrap.optim.step.choice import Method
from precisionwrap.optim.step.growth import Growth, multiply_by_gates
from precisionwrap.optim.step.verdict import Verdict, combine, refuse_parted_ranks
from precisionwrap.runtime.runtime import Runtime, count_update, runtime_of
from precisionwrap.shards.shard import Shard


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
    return WrappedOptimizer(optimizers, list(dict.fromkeys(map(runtime_of, models))))


class WrappedOptimizer(Optimizer):
    """Holds no groups or state of its own, so schedulers may be built on it or on the inner optimizer.

    Beside torch's interface, integrations and checkpoints use `optimizers`, `held_shards`, `scaled_loss`,
    `steps_parameters_directly`, `own_state` and `load_own_state`.
    """

    follows_policy = True  # so the guard against unwrapped optimizers lets it step

    def __init__(self, optimizers: list[Optimizer], runtimes: list[Runtime]) -> None:
        self.optimizers, self._runtimes = optimizers, runtimes
        self._policy = runtimes[0].policy
        self._counts = {"steps": 0, "skipped_in_a_row": 0}
        self._homes = {
            id(shard.param): (runtime, shard) for runtime in runtimes for shard in runtime.shards()
        }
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
        parts = self._parts()
        for part in parts:
            guards.refuse_lost_decay(part.optimizer, part.runtimes)
        if self._policy.update_in_backward:
            require_pieces(parts)
        for inner in optimizers:
            torchao.mend_moment_dtypes(inner)
        for runtime in runtimes:
            runtime.scaler = runtimes[0].scaler
            runtime.optimizers.update(dict.fromkeys(optimizers, True))
        for inner in optimizers:
            vars(inner)[state_dicts.WRAPPER] = weakref.ref(self)
            if (loaded := vars(inner).pop(state_dicts.WRAPPER_STATE, None)) is not None:
                self.load_own_state(loaded)
        if len(optimizers) > 1:
            schedulers.watch_momentum_cycles()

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
        # A graph that is kept will need the weights again, so then `step()` updates them.
        keeps_graph = kwargs.get("retain_graph") or kwargs.get("create_graph")
        if keeps_graph or not self._policy.update_in_backward:
            with self.scaled_loss(loss, average) as scaled:
                scaled.backward(**kwargs)
            return
        early = self._begin_early_step()
        updaters = {r.backend: Updater(early.held, partial(early.update, r)) for r in self._runtimes}
        try:
            with self.scaled_loss(loss, average, updaters) as scaled:
                scaled.backward(**kwargs)
            for runtime in self._runtimes:
                runtime.gradients.early.use_the_rest()
        except BaseException as error:
            for runtime in self._runtimes:
                runtime.gradients.early.interrupt()
            refuse_stale_graph(error)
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
        self._early = EarlyStep(self._runtimes, parts, self._growth)
        return self._early

    def _pending_early_step(self) -> EarlyStep | None:
        """The step that backward has begun, if it has. One that a failed backward left is put away."""
        if self._early is not None and not self._early.is_pending:
            self._early.finish()
            self._early = None
        return self._early

    @contextmanager
    def scaled_loss(
        self, loss: Tensor, average: bool = True, updaters: Mapping[Backend, Updater] | None = None
    ) -> Iterator[Tensor]:
        """For a framework that calls backward itself: it does so inside this, on the tensor that this gives."""
        for runtime in self._runtimes:
            runtime.gradients.check_averaging(average)
            runtime.gradients.count_together("a backward")
        scale = self._runtimes[0].scaler.take()
        factor = scale if average else scale * self._ranks_averaged_over()
        for runtime in self._runtimes:
            runtime.gradients.expect(scale)
        with request.making(request.Request(scale, average, updaters or {})):
            yield loss if factor == 1 else loss.float() * factor

    def _ranks_averaged_over(self) -> int:
        """What the backends divide by, and a sum must make up for."""
        sizes = {1 if self._policy.reproducible else runtime.ranks.data.size for runtime in self._runtimes}
        if len(sizes) > 1:
            raise PolicyError(
                "average=False needs the optimizer's models to be spread over the same number of ranks. "
                "Give them one mesh, or wrap an optimizer for each."
            )
        return sizes.pop()

    def steps_parameters_directly(self, inner: Optimizer) -> bool:
        """Whether this one of `optimizers` sees the parameters as they are stored, which on FSDP are shards."""
        return any(part.optimizer is inner and part.method is Method.STOCK for part in self._parts())

    def held_shards(self) -> list[Shard]:
        """The trainable shards that the inner optimizers hold now, in the order of their groups."""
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
        stock_averages.mend_diffusers()
        for runtime in self._runtimes:
            runtime.refuse_while_applied("optimizer.step()")
            guards.refuse_step_in_backward(runtime)
            guards.refuse_unscaled_backward(runtime)
        for runtime in self._runtimes:
            runtime.before_step()

        if early := self._pending_early_step():
            self._finish_early_step(early, parts)
        else:
            self._take_whole_step(parts)

    def _take_whole_step(self, parts: list[Part]) -> None:
        shards = [shard for part in parts for shard in part.shards]
        verdict = Verdict(self._runtimes, shards, limit_of_step(self._runtimes, self.optimizers))
        skipped = not math.isfinite(verdict.norm)
        self.last_step = StepReport(verdict.norm, skipped, self._runtimes[0].scaler.latest)
        self._note_step(shards, skipped)
        if skipped:
            self._note_skip(verdict.culprit or "the model", "on every rank")
            return
        holders = {shard: part.optimizer for part in parts for shard in part.shards}
        gates, norms = verdict.gates_and_norms(self._growth, holders)
        factors = verdict.factors()
        self._counts = {"steps": self._counts["steps"] + 1, "skipped_in_a_row": 0}
        count = count_update(self._runtimes)
        for runtime in self._runtimes:
            runtime.note_step_of(holders)
        for part in parts:
            own = {shard: factors[shard] for shard in part.shards}
            if gates and not part.steps_in_pieces:
                multiply_by_gates(part.shards, gates)
            part.step(own, count, gates if part.steps_in_pieces else None, norms)

    def _finish_early_step(self, early: EarlyStep, parts: list[Part]) -> None:
        with ExitStack() as hooks:
            for part in parts:
                hooks.enter_context(part.stepping())
            early.update_the_rest()
            outcome, self._early = early.finish(), None

        shards = list(early.held)
        skipped = outcome.skipped
        self.last_step = StepReport(combine(outcome.norms, self._policy.clip.norm_type), skipped, 1.0)
        self._note_step(shards, skipped)
        refuse_parted_ranks(outcome.ranks_parted, self._runtimes)
        if outcome.not_finite:
            extent = "on every rank" if skipped else "for those tensors alone, on every rank"
            self._note_skip(some(shard.name for shard in outcome.not_finite), extent)
        else:
            self._counts["skipped_in_a_row"] = 0
        if not skipped:
            self._counts["steps"] += 1

    def _note_step(self, shards: list[Shard], skipped: bool) -> None:
        for runtime in self._runtimes:
            runtime.gradients.mark_stepped(shards)
        for inner in self.optimizers:
            torch_private.mark_stepped(inner)
        self._runtimes[0].scaler.update(skipped)

    def _note_skip(self, culprit: str, extent: str) -> None:
        self._counts["skipped_in_a_row"] += 1
        count = self._counts["skipped_in_a_row"]
        cause = f"the gradient of {culprit} is not finite"
        if count > self._policy.max_skipped_steps:
            raise PolicyError(
                f"{count} steps in a row were skipped, and max_skipped_steps is {count - 1}: {cause}. "
                "`python -m precisionwrap doctor` finds the first module that overflows."
            )
        if self._policy.loss_scale is None:
            warn(f"Step {self._counts['steps'] + 1} was skipped {extent}: {cause}.")

    def _parts(self) -> list[Part]:
        return find_parts(self.optimizers, self._homes, self._runtimes[0])

    def own_state(self) -> dict[str, Any]:
        """What the inner optimizers' state lacks, in plain values: counts, the loss scale and running norms."""
        for runtime in self._runtimes:
            runtime.gradients.early.refuse("Saving the optimizer", self.held_shards(), "Save after step().")
        self._pending_early_step()
        growth = {} if self._growth is None else {"running_norms": self._growth.state_dict()}
        return {
            **self._counts,
            "updates": max(runtime.updates for runtime in self._runtimes),
            "loop_clips": any(runtime.gradients.loop_clips for runtime in self._runtimes),
            "loss_scale": self._runtimes[0].scaler.state_dict(),
            **growth,
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        """The reverse of `own_state`."""
        self._counts = {name: state[name] for name in self._counts}
        updates = state.get("updates", state["steps"])
        for runtime in self._runtimes:
            # The state of an optimizer that never stepped is loaded to start afresh, not to go back in time.
            runtime.updates = updates if state["steps"] else max(updates, runtime.updates)
            runtime.gradients.loop_clips |= state.get("loop_clips", False)
        self._runtimes[0].scaler.load_state_dict(state["loss_scale"])
        if self._growth is not None:
            self._growth.load_state_dict(state.get("running_norms", []))

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, which says what it covers. `save_checkpoint` writes one that loads anywhere."""
        saved = [inner.state_dict() for inner in self.optimizers]
        return saved[0] if len(saved) == 1 else state_dicts.joined(saved)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own state, or a whole one. The model's weights may be loaded before or after."""
        if state_dicts.RECORD in state_dict:
            self._load_format_2(state_dict)
        elif len(self.optimizers) == 1:
            self.optimizers[0].load_state_dict(state_dict)
        else:
            for inner, own in zip(
                self.optimizers, state_dicts.parted(state_dict, self.optimizers), strict=True
            ):
                inner.load_state_dict(own)

    def _load_format_2(self, state_dict: dict[str, Any]) -> None:
        """It is the first optimizer's state, with all the rest under one more key."""
        first = dict(state_dict)
        ours = first.pop(state_dicts.RECORD)
        saved = [first, *ours["others"]]
        if len(saved) != len(self.optimizers):
            raise PolicyError(
                f"The state is of {len(saved)} optimizers, but this one wraps {len(self.optimizers)}."
            )
        for inner, own in zip(self.optimizers, saved, strict=True):
            inner.load_state_dict(state_dicts.as_format_2(own))
        self.load_own_state(ours)
        for index, (runtime, shard) in enumerate(self._homes.values()):
            if shard.hidden is not None and index in ours["hidden"]:
                bits = ours["hidden"][index]
                is_whole = len(bits) == shard.plan.numel
                runtime.offer_hidden_bits(
                    shard, bits[shard.start : shard.stop] if is_whole else bits, check=None
                )
