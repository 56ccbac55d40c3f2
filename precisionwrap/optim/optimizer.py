"""The optimizer that `wrap_optimizer` returns: unscale, check, clip, update."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.base import torch_private
from precisionwrap.errors import PolicyError, warn
from precisionwrap.libraries import torchao
from precisionwrap.optim import guards, stock, update
from precisionwrap.optim.clip import EPSILON
from precisionwrap.optim.norm import Measurement, measure
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard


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
        self.last_step: StepReport | None = None
        self.defaults = dict(ChainMap(*(inner.defaults for inner in optimizers)))
        torch_private.init_optimizer_hooks(self)
        for runtime in runtimes:
            for name in ("clip", "loss_scale", "max_skipped_steps"):
                if getattr(runtime.policy, name) != getattr(self._policy, name):
                    raise PolicyError(
                        f"The models' policies differ in {name}, but one optimizer makes one decision. "
                        "Make them agree, or wrap an optimizer for each model."
                    )
        self._held()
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

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """`loss.backward(**kwargs)`, under the policy's loss scale."""
        with self._runtimes[0].scaler.running() as scale:
            for runtime in self._runtimes:
                runtime.expect_gradients(scale)
            (loss if scale == 1 else loss.float() * scale).backward(**kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for inner in self.optimizers:
            inner.zero_grad(set_to_none)
            for param in guards.params_of(inner):
                if home := self._homes.get(id(param)):
                    home[1].grad_scale, home[1].clipped = 1.0, None
        for runtime in self._runtimes:
            runtime.plain_backward = False

    def _step(self) -> None:
        held = self._held()
        for runtime in self._runtimes:
            if runtime.plain_backward and (cause := guards.why_wrapper_is_needed(runtime.policy)):
                raise PolicyError(
                    f"The policy has {cause}, but these gradients come from loss.backward(). "
                    "Call optimizer.backward(loss) in its place."
                )
            runtime.settle()
            runtime.accumulator.reset()

        shards = [shard for _, _, own in held for shard in own]
        report, culprit = self._measure(shards)
        self.last_step = report
        max_norm = self._policy.clip.max_norm or math.inf
        shrink = min(1.0, max_norm / (report.grad_norm + EPSILON)) if not report.skipped else 0.0
        factors = {shard: (1.0 if shard.clipped else shrink) / shard.grad_scale for shard in shards}
        for shard in shards:
            shard.clipped = None
        for inner in self.optimizers:
            torch_private.mark_stepped(inner)
        self._runtimes[0].scaler.update(report.skipped)
        if report.skipped:
            self._skip(culprit)
            return

        self._counts = {"steps": self._counts["steps"] + 1, "skipped_in_a_row": 0}
        for inner, runtime, own in held:
            its_factors = {shard: factors[shard] for shard in own}
            if has_update_rule(runtime.policy):
                update.step(inner, runtime.policy, its_factors)
            else:
                stock.step(
                    inner, its_factors, runtime.world.device, runtime.policy.seed, self._counts["steps"]
                )

    def _measure(self, shards: list[Shard]) -> tuple[StepReport, str | None]:
        """The step's one read from the device. Gradients that are clipped already are not measured again."""
        norm_type = self._policy.clip.norm_type
        parts: list[Measurement] = list({shard.clipped: None for shard in shards if shard.clipped})
        rest = {shard for shard in shards if not shard.clipped}
        if rest or not parts:
            parts.append(measure(self._runtimes, rest, norm_type))
        rows = torch.stack([part.values for part in parts]).tolist()
        norms, indices, routes = zip(*rows, strict=True)
        if any(routes):
            raise PolicyError(
                "Ranks called different units in this step, which mixes up sharded weights. Set "
                "backend.unused_params and leave skipped modules out of backend.units, or use ddp."
            )
        norm = _combine(norms, norm_type)
        names = [
            part.shards[int(i)].name for part, i in zip(parts, indices, strict=True) if i < len(part.shards)
        ]
        scale = self._runtimes[0].scaler.latest
        return StepReport(norm, not math.isfinite(norm), scale), next(iter(names), None)

    def _skip(self, culprit: str | None) -> None:
        self._counts["skipped_in_a_row"] += 1
        count, cause = (
            self._counts["skipped_in_a_row"],
            f"the gradient of {culprit or 'the model'} is not finite",
        )
        if count > self._policy.max_skipped_steps:
            raise PolicyError(
                f"{count} steps in a row were skipped, and max_skipped_steps is {count - 1}: {cause}. "
                "`python -m precisionwrap doctor` finds the first module that overflows."
            )
        if self._policy.loss_scale is None:
            warn(f"Step {self._counts['steps'] + 1} was skipped on every rank: {cause}.")

    def _held(self) -> list[tuple[Optimizer, Runtime, list[Shard]]]:
        """Each inner optimizer, a model whose update rule it follows, and its trainable shards.

        Checked on every step, since groups are live.
        """
        held, seen = [], set()
        for inner in self.optimizers:
            homes = [self._home(param) for param in guards.params_of(inner)]
            trainable = [(runtime, shard) for runtime, shard in homes if shard.plan.trainable]
            runtimes = list(dict.fromkeys(runtime for runtime, _ in trainable)) or self._runtimes[:1]
            if len({(r.policy.update, r.policy.state_dtype) for r in runtimes}) > 1:
                raise PolicyError(
                    "One optimizer holds models with different update rules. Give each its own."
                )
            for runtime in runtimes:
                guards.refuse_shape_dependent(inner, runtime)
            if has_update_rule(runtimes[0].policy):
                update.check_supported(inner, runtimes[0].policy)
            for _, shard in trainable:
                if shard in seen:
                    raise PolicyError(f"{shard.name} is held twice, so it would step twice. List it once.")
                seen.add(shard)
            held.append((inner, runtimes[0], [shard for _, shard in trainable]))
        return held

    def _home(self, param: Tensor) -> tuple[Runtime, Shard]:
        if id(param) not in self._homes:
            guards.refuse_stale(param)
            raise PolicyError(
                f"The optimizer holds a tensor of shape {list(param.shape)} from outside the model, whose "
                "gradient no rank would share. Make it a parameter of the model, or wrap its module and "
                "pass both models."
            )
        return self._homes[id(param)]

    def own_state(self) -> dict[str, Any]:
        return {**self._counts, "loss_scale": self._runtimes[0].scaler.state_dict()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self._counts = {name: state[name] for name in self._counts}
        self._runtimes[0].scaler.load_state_dict(state["loss_scale"])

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
        for (inner, runtime, _), state in zip(self._held(), saved, strict=True):
            inner.load_state_dict(state)
            if has_update_rule(runtime.policy):  # torch has just cast the moments to their weights' dtype
                indices = [index for group in state["param_groups"] for index in group["params"]]
                for param, index in zip(guards.params_of(inner), indices, strict=True):
                    for name, value in state["state"].get(index, {}).items():
                        if name in update.MOMENTS and value is not None:
                            inner.state[param][name] = value.to(param.device, copy=True)
        if ours:
            self.load_own_state(ours)
            for index, (_, shard) in enumerate(self._homes.values()):
                if shard.hidden is not None and index in ours["hidden"]:
                    shard.hidden.copy_(ours["hidden"][index])
