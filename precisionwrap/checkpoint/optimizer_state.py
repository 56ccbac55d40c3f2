"""Optimizer state by parameter name, so that it can be split and typed differently when it is loaded."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.base.nested import map_tensors
from precisionwrap.checkpoint.tensors import Piece, Reader
from precisionwrap.errors import CheckpointError, some
from precisionwrap.libraries import torchao
from precisionwrap.numerics import noise
from precisionwrap.optim import int8_moments
from precisionwrap.optim.methods import Method
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.optim.rules import MOMENTS
from precisionwrap.optim.state import HOST_COUNTERS, as_stored, is_device_tensor, moment_dtype, split
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

# How a step is carried out is the new run's choice.
_NOT_SAVED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")

Conversions = set[tuple[str, torch.dtype, torch.dtype]]


class OptimizerState:
    """The part of an optimizer, wrapped or stock, that belongs to one model."""

    def __init__(self, optimizer: Optimizer, runtime: Runtime) -> None:
        self._optimizer, self._runtime = optimizer, runtime
        inner = optimizer.optimizers if isinstance(optimizer, WrappedOptimizer) else [optimizer]
        shard_of = {id(shard.param): shard for shard in runtime.shards()}
        self._groups = [
            (owner, group, [shard_of[id(param)] for param in group["params"] if id(param) in shard_of])
            for owner in inner
            for group in owner.param_groups
        ]
        self._methods = dict.fromkeys(inner, Method.STOCK)
        if isinstance(optimizer, WrappedOptimizer):
            self._methods = {part.optimizer: part.method for part in optimizer._parts()}
        if not any(shards for _, _, shards in self._groups):
            raise CheckpointError(
                "The optimizer holds none of this model's parameters. Build it after wrap_model."
            )

    def collect(self) -> tuple[dict[str, Piece], dict[str, Any]]:
        """This rank's pieces of the elementwise state, and for each of its parameters the rest."""
        pieces, params = {}, {}
        for owner, _, shards in self._groups:
            for shard in shards:
                if not shard.owner or shard.start == shard.stop:
                    continue
                moments, rest = split(owner.state.get(shard.param, {}), shard)
                for key, moment in moments.items():
                    local = torchao.dequantised(shard.unwrap(moment))
                    pieces[_key(shard, key)] = Piece(local.detach().reshape(-1), shard.shape, shard.start)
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
            in_8_bits = any(shard.plan.state_dtype == torch.int8 for shard in shards)
            if in_8_bits and any(map(theirs["options"].get, ("amsgrad", "momentum"))):
                raise CheckpointError(
                    "8-bit state cannot hold the checkpoint's amsgrad or momentum. Use bf16_sr."
                )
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
                    state = {
                        key: self._placed(owner, key, value, group, shard)
                        for key, value in entry["other"].items()
                    }
                    flat = {
                        key: reader.read(_key(shard, key), shard.start, shard.stop)
                        for key in entry["elementwise"]
                    }
                    self._convert(flat, state, shard, group, reader, converted)
                    owner.state[shard.param] = as_stored(state, shard) | {
                        key: _like(shard, owner, key, v) for key, v in flat.items()
                    }
        if isinstance(self._optimizer, WrappedOptimizer) and saved["wrapper"]:
            self._optimizer.load_own_state(saved["wrapper"])

    def _placed(self, owner: Optimizer, key: str, value: Any, group: dict[str, Any], shard: Shard) -> Any:
        """State other than a moment, in the form and on the device where this run keeps it."""
        if key == "step" and self._methods[owner] is Method.KERNEL:
            return int(value)
        if key == "step" and "fused" in group:  # torch's own, which counts in a tensor
            value = torch.tensor(float(value))
        if key in HOST_COUNTERS and not (group.get("fused") or group.get("capturable")):
            return value
        if isinstance(owner, torch.optim.Adafactor) and is_device_tensor(value):
            # Its factors must have the dtype of the weight that it sees.
            value = value.to(torch.float32 if has_update_rule(self._runtime.policy) else shard.plan.storage)
        return map_tensors(lambda tensor: tensor.to(self._runtime.world.device), value)

    def _convert(
        self,
        flat: dict[str, Tensor],
        state: dict[str, Any],
        shard: Shard,
        group: dict[str, Any],
        reader: Reader,
        converted: Conversions,
    ) -> None:
        """Bring moments to this policy's dtype, in place."""
        policy = self._runtime.policy
        dtype = shard.plan.state_dtype
        wanted = {
            key: moment_dtype(key, group, shard.plan) if has_update_rule(policy) else dtype for key in flat
        }
        keys = [
            key
            for key, value in flat.items()
            if value.dtype != wanted[key] and (key in MOMENTS or value.is_floating_point())
        ]
        converted.update(("moments", flat[key].dtype, wanted[key]) for key in keys)
        if keys and int8_moments.SPAN in state:
            flat["exp_avg"], flat["exp_avg_sq"] = int8_moments.decode(
                flat["exp_avg"], flat["exp_avg_sq"], state
            )
        if keys and dtype == torch.int8:
            # All ranks must choose one unit, so each looks at the whole tensor. It is a conversion's cost alone.
            largest = reader.read(_key(shard, "exp_avg_sq")).max().to(self._runtime.world.device)
            key = torch.tensor(noise.key(policy.seed, -1, shard.name, shard.start), dtype=torch.int32)
            m, v = flat["exp_avg"], flat["exp_avg_sq"]
            drawn = noise.draw(key, len(m))
            flat["exp_avg"], flat["exp_avg_sq"] = int8_moments.encode(m, v, largest, group, state, drawn)
        flat.update({key: flat[key].to(wanted[key]) for key in keys})

    def _refuse_factored(self, owner: Optimizer, key: str, value: object) -> None:
        """Such state is whole on every rank only where the optimizer sees whole tensors."""
        sees_shards = self._runtime.backend.is_sharded and self._methods[owner] is Method.STOCK
        if sees_shards and isinstance(value, Tensor) and value.ndim:
            raise CheckpointError(
                f"{type(owner).__name__}'s {key} is not elementwise, so it cannot follow a weight into other "
                "shards. Use wrap_optimizer, and set `optimizer.per_tensor = True` if each tensor's update depends "
                "on that tensor alone. Otherwise use ddp or single, or leave the optimizer out of the checkpoint."
            )


def _key(shard: Shard, state_key: str) -> str:
    return f"optimizer.{shard.name}.{state_key}"


def _like(shard: Shard, owner: Any, key: str, values: Tensor) -> Tensor:
    """State of the kind that the optimizer itself would make for this parameter."""
    tensor = torchao.new_moment(owner, shard.param, key)
    if tensor is None:
        tensor = torch.empty_like(shard.param, dtype=values.dtype)
    local = shard.unwrap(tensor)
    local.copy_(values.view(local.shape).to(local.device))
    return tensor
