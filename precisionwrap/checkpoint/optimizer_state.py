"""Optimizer state by parameter name, so that it can be split and typed differently when it is loaded."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.checkpoint.tensors import FlatRange, Reader
from precisionwrap.errors import CheckpointError, some
from precisionwrap.internals.nested import map_tensors
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.optim.state.layout import split
from precisionwrap.optim.state.restore import Conversions, Saved, require_room, restored
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

# How a step is carried out is the new run's choice.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


class OptimizerState:
    """The part of an optimizer, wrapped or stock, that belongs to one model."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime) -> None:
        optimizer = getattr(optimizer, "under_policy", optimizer)  # of one that an accelerator has prepared
        self._optimizer, self._runtime = optimizer, runtime
        inner = optimizer.optimizers if isinstance(optimizer, WrappedOptimizer) else [optimizer]
        shard_of = {id(shard.param): shard for shard in runtime.shards()}
        self._groups = [
            (owner, group, [shard_of[id(param)] for param in group["params"] if id(param) in shard_of])
            for owner in inner
            for group in owner.param_groups
        ]
        self._steps_directly = {
            owner: not isinstance(optimizer, WrappedOptimizer) or optimizer.steps_parameters_directly(owner)
            for owner in inner
        }
        if not any(shards for _, _, shards in self._groups):
            raise CheckpointError(
                "The optimizer holds none of this model's parameters. Build it after wrap_model."
            )

    def collect(self, mine: set[Shard]) -> tuple[dict[str, FlatRange], dict[str, Any]]:
        """The pieces of these shards' elementwise state, and for each of their parameters the rest."""
        pieces, params = {}, {}
        for owner, _, shards in self._groups:
            for shard in shards:
                if shard not in mine or shard.start == shard.stop:
                    continue
                moments, rest = split(owner.state.get(shard.param, {}), shard)
                for key, moment in moments.items():
                    local = torchao.dequantised(shard.unwrap(moment))
                    pieces[_key(shard, key)] = FlatRange(local.detach().reshape(-1), shard.shape, shard.start)
                for key, value in rest.items():
                    self._refuse_factored(owner, key, value)
                other = map_tensors(lambda t: t.to("cpu", copy=True), map_tensors(shard.unwrap, rest))
                params[shard.name] = {"elementwise": list(moments), "other": other}
        return pieces, params

    def summary(self, params: dict[str, Any]) -> dict[str, Any]:
        groups = [
            {
                "optimizer": type(owner).__name__,
                "params": [shard.name for shard in shards],
                "options": {key: value for key, value in group.items() if key not in _NOT_SAVED},
            }
            for owner, group, shards in self._groups
        ]
        own = self._optimizer.own_state() if isinstance(self._optimizer, WrappedOptimizer) else None
        return {"groups": groups, "params": params, "wrapper": own}

    def check(self, saved: dict[str, Any]) -> None:
        way_out = "Build the optimizer as the saved run did, or load without it."
        if len(saved["groups"]) != len(self._groups):
            raise CheckpointError(
                f"The checkpoint has {len(saved['groups'])} parameter groups, not {len(self._groups)}. {way_out}"
            )
        for (owner, _, shards), theirs in zip(self._groups, saved["groups"], strict=True):
            if theirs["optimizer"] != type(owner).__name__:
                raise CheckpointError(
                    f"The checkpoint has {theirs['optimizer']}'s state, not {type(owner).__name__}'s. {way_out}"
                )
            if differing := {shard.name for shard in shards} ^ set(theirs["params"]):
                raise CheckpointError(f"The parameter groups differ in {some(sorted(differing))}. {way_out}")
            for shard in shards:
                require_room(shard, theirs["options"])
            for name in theirs["params"]:
                for key, value in saved["params"].get(name, {"other": {}})["other"].items():
                    self._refuse_factored(owner, key, value)

    def restore(self, saved: dict[str, Any], reader: Reader, converted: Conversions) -> None:
        for (owner, group, shards), theirs in zip(self._groups, saved["groups"], strict=True):
            for key, value in theirs["options"].items():
                if isinstance(group.get(key), Tensor):  # torchao keeps the rate in a tensor
                    group[key].fill_(float(value))
                else:
                    group[key] = value
            for shard in shards:
                owner.state.pop(shard.param, None)
                entry = saved["params"].get(shard.name)
                if entry and (entry["elementwise"] or entry["other"]):
                    moments = {
                        key: reader.read(_key(shard, key), shard.start, shard.stop)
                        for key in entry["elementwise"]
                    }
                    own = Saved(moments, entry["other"], partial(_largest_v, reader, shard), converted)
                    owner.state[shard.param] = restored(own, owner, group, self._runtime, shard)
        if isinstance(self._optimizer, WrappedOptimizer) and saved["wrapper"]:
            self._optimizer.load_own_state(saved["wrapper"])

    def _refuse_factored(self, owner: Optimizer, key: str, value: object) -> None:
        """Such state is whole on every rank only where the optimizer sees whole tensors."""
        sees_shards = self._runtime.backend.is_sharded and self._steps_directly[owner]
        if sees_shards and isinstance(value, Tensor) and value.ndim:
            raise CheckpointError(
                f"{type(owner).__name__}'s {key} is not elementwise, so it cannot follow a weight into other "
                "shards. Use wrap_optimizer, and set `optimizer.per_tensor = True` if each tensor's update depends "
                "on that tensor alone. Otherwise use ddp or single, or leave the optimizer out of the checkpoint."
            )


def _key(shard: Shard, state_key: str) -> str:
    return f"optimizer.{shard.name}.{state_key}"


def _largest_v(reader: Reader, shard: Shard) -> Tensor:
    return reader.read(_key(shard, "exp_avg_sq")).max()
