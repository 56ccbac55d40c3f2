"""The inner optimizers of a wrapped one: what each holds, and how each takes its step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.optim import guards, rules, stock, update
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

Homes = Mapping[int, tuple[Runtime, Shard]]  # by the id of a parameter


@dataclass(frozen=True)
class Part:
    """One inner optimizer, its models, and the trainable shards that it holds. The models share an update rule."""

    optimizer: Optimizer
    runtimes: list[Runtime]
    shards: list[Shard]

    def step(self, factors: Mapping[Shard, float], count: int) -> None:
        """Take step number `count`, with each gradient multiplied by its factor."""
        policy, device = self.runtimes[0].policy, self.runtimes[0].world.device
        if has_update_rule(policy):  # the kernel applies the factors as it reads
            update.step(self.optimizer, policy, factors)
            return
        for runtime in self.runtimes:
            runtime.gradients.mark_unscaled(factors)
        stock.step(self.optimizer, factors, device, policy.seed, count)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
        if has_update_rule(
            self.runtimes[0].policy
        ):  # torch has just cast the moments to their weights' dtype
            indices = [index for group in state["param_groups"] for index in group["params"]]
            for param, index in zip(guards.params_of(self.optimizer), indices, strict=True):
                for name, value in state["state"].get(index, {}).items():
                    if name in rules.MOMENTS and value is not None:
                        self.optimizer.state[param][name] = value.to(param.device, copy=True)


def find_parts(optimizers: Sequence[Optimizer], homes: Homes, default: Runtime) -> list[Part]:
    """Checked on every step, since groups are live. An optimizer with nothing to train follows `default`."""
    parts, seen = [], set()
    for inner in optimizers:
        held = [_home(param, homes) for param in guards.params_of(inner)]
        trainable = [(runtime, shard) for runtime, shard in held if shard.plan.trainable]
        runtimes = list(dict.fromkeys(runtime for runtime, _ in trainable)) or [default]
        if len({(r.policy.update, r.policy.state_dtype) for r in runtimes}) > 1:
            raise PolicyError("One optimizer holds models with different update rules. Give each its own.")
        for runtime in runtimes:
            guards.refuse_shape_dependent(inner, runtime)
        if has_update_rule(runtimes[0].policy):
            rules.rule_for(inner, runtimes[0].policy)
        for _, shard in trainable:
            if shard in seen:
                raise PolicyError(f"{shard.name} is held twice, so it would step twice. List it once.")
            seen.add(shard)
        parts.append(Part(inner, runtimes, [shard for _, shard in trainable]))
    return parts


def _home(param: Tensor, homes: Homes) -> tuple[Runtime, Shard]:
    if id(param) not in homes:
        guards.refuse_stale(param)
        raise PolicyError(
            f"The optimizer holds a tensor of shape {list(param.shape)} from outside the model, whose "
            "gradient no rank would share. Make it a parameter of the model, or wrap its module and "
            "pass both models."
        )
    return homes[id(param)]
