"""Which `Stepper` updates which tensor. It is decided once, and again only if the optimizers' groups change."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.optim import guards
from precisionwrap.optim.state.layout import ParamGroup
from precisionwrap.optim.step import choice, exchange
from precisionwrap.optim.step.stepper import Stepper
from precisionwrap.optim.step.stock import StockStepper
from precisionwrap.optim.step.whole_tensor import WholeTensorStepper
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard


@dataclass(frozen=True)
class Roster:
    steppers: list[Stepper]  # one for each inner optimizer
    held: dict[Shard, Stepper]  # the trainable shards, in the order of their groups


class RosterKeeper:
    """Scripts add groups, and loading replaces them. So each use compares them with what the roster was made from."""

    def __init__(self, optimizers: list[Optimizer], models: ModelSet) -> None:
        self.optimizers, self.models = optimizers, models
        self._roster = Roster([], {})
        self._made_from: list[object] = []
        self._placements: dict[Runtime, list[exchange.Placement]] = {}

    def current(self) -> Roster:
        """Raises if an optimizer cannot follow the policy. Collective when a model first needs whole tensors."""
        if (outline := self._outline()) != self._made_from:
            self._roster, self._made_from = self._make(), outline
        for stepper in self._roster.steppers:
            choice.refuse_options(stepper.optimizer, stepper.policy)
        return self._roster

    def _outline(self) -> list[object]:
        """All that the choice depends on. An id cannot pass to another object while the roster uses its own."""
        outline: list[object] = []
        for inner in self.optimizers:
            outline += id(inner), getattr(inner, "elementwise", None), getattr(inner, "per_tensor", None)
            outline += [(id(group), list(map(id, group["params"]))) for group in inner.param_groups]
        return outline

    def _make(self) -> Roster:
        roster = Roster([], {})
        for inner in self.optimizers:
            groups: dict[Shard, ParamGroup] = {}
            runtimes = []
            for group in inner.param_groups:
                for runtime, shard in map(self._find, group["params"]):
                    if not shard.plan.trainable:
                        continue
                    if shard in groups or shard in roster.held:
                        raise PolicyError(
                            f"{shard.name} is held twice, so it would step twice. List it once."
                        )
                    groups[shard] = group
                    runtimes.append(runtime)
            # An optimizer with nothing to train follows the first model.
            stepper = self._stepper_for(inner, ModelSet(runtimes or list(self.models)[:1]), groups)
            roster.steppers.append(stepper)
            roster.held.update(dict.fromkeys(groups, stepper))
        return roster

    def _find(self, param: Tensor) -> tuple[Runtime, Shard]:
        for runtime in self.models:
            if (shard := runtime.shard_of.get(id(param))) is not None:
                return runtime, shard
        guards.refuse_stale(param)
        raise PolicyError(
            f"The optimizer holds a tensor of shape {list(param.shape)} from outside the model, whose "
            "gradient no rank would share. Make it a parameter of the model, or wrap its module and "
            "pass both models."
        )

    def _stepper_for(
        self, optimizer: Optimizer, models: ModelSet, groups: dict[Shard, ParamGroup]
    ) -> Stepper:
        if len({(r.policy.update, r.policy.state_dtype, r.policy.reproducible) for r in models}) > 1:
            raise PolicyError("One optimizer holds models with different update rules. Give each its own.")
        chosen = choice.stepper_class(optimizer, models.policy, (shard.plan for shard in groups))
        if chosen is WholeTensorStepper:
            return WholeTensorStepper(optimizer, models, groups, self._placements_of(models))
        if chosen is StockStepper:
            for runtime in models:
                guards.refuse_shape_dependent(optimizer, runtime)
        return chosen(optimizer, models, groups)

    def _placements_of(self, models: ModelSet) -> list[exchange.Placement]:
        """Gathered once, so that one rank may make a new roster by itself, as when it alone saves."""
        for runtime in models:
            if runtime not in self._placements:
                self._placements[runtime] = exchange.gather_placements(runtime)
        return [placement for runtime in models for placement in self._placements[runtime]]
