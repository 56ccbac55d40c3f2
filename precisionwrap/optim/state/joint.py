"""The state dict of a wrapped optimizer, which looks like that of one optimizer with all its inner ones' groups."""

import json
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError, StateDictError
from precisionwrap.optim.state.state_dicts import RECORD, StateDict, param_ids
from precisionwrap.runtime.model_set import ModelSet


def join(state_dicts: Sequence[StateDict]) -> StateDict:
    if len(state_dicts) == 1:
        return state_dicts[0]
    whole: StateDict = {"state": {}, "param_groups": []}
    for own in state_dicts:
        offset = len(param_ids(whole))
        for key, value in own["state"].items():
            whole["state"][key + offset if isinstance(key, int) else key] = value
        for group in own["param_groups"]:
            whole["param_groups"].append(group | {"params": [key + offset for key in group["params"]]})
    return whole


def split(whole: StateDict, optimizers: Sequence[Optimizer]) -> list[StateDict]:
    """A state dict for each of `optimizers`: the reverse of `join`."""
    if RECORD in whole:
        return _split_format_2(whole, optimizers)
    if len(optimizers) == 1:
        return [whole]
    groups, parts = list(whole["param_groups"]), []
    if len(groups) != (count := sum(len(optimizer.param_groups) for optimizer in optimizers)):
        raise StateDictError(f"The state has {len(groups)} parameter groups, but the optimizer has {count}.")
    for optimizer in optimizers:
        own = {"param_groups": [groups.pop(0) for _ in optimizer.param_groups]}
        parts.append(own | {"state": {i: whole["state"][i] for i in param_ids(own) if i in whole["state"]}})
    return parts


def _split_format_2(whole: StateDict, optimizers: Sequence[Optimizer]) -> list[StateDict]:
    """That format is the first optimizer's state dict, with all the rest under one more key."""
    first = dict(whole)
    others = first.pop(RECORD)["others"]
    if 1 + len(others) != len(optimizers):
        raise PolicyError(
            f"The state is of {1 + len(others)} optimizers, but this one wraps {len(optimizers)}."
        )
    parts = []
    for own in (first, *others):
        groups: list[dict[str, Any]] = list(own["param_groups"])
        groups[0] = {**groups[0], RECORD: json.dumps({"format": 2})}
        parts.append({**own, "param_groups": groups})
    return parts


def offer_format_2_hidden_bits(hidden: dict[int, Tensor], models: ModelSet) -> None:
    """That format keeps them by each parameter's position in the models, whole or as this rank's range."""
    owned = [(runtime, shard) for runtime in models for shard in runtime.shards()]
    for position, (runtime, shard) in enumerate(owned):
        if shard.hidden is not None and position in hidden:
            bits = hidden[position]
            is_whole = len(bits) == shard.plan.numel
            runtime.offer_hidden_bits(shard, bits[shard.start : shard.stop] if is_whole else bits, check=None)
