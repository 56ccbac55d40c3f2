"""`state_dict()` and `load_state_dict()` of any optimizer that holds a wrapped model's weights.

By themselves they know nothing of shards, and cast all state to its weight's dtype. So a state dict gains a record
of what it holds, and loading checks that. The record is one string in the first group, and `master24`'s hidden
bits stand among each weight's state, because torch's distributed helpers keep nothing else.
"""

import functools
import inspect
import json
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.backends.base import is_distributed
from precisionwrap.backends.sharded import OTHER_SHARD_WAY_OUT
from precisionwrap.errors import PolicyError, StateDictError
from precisionwrap.internals import patching, torch_private
from precisionwrap.model_libraries import torchao
from precisionwrap.optim.guards import params_of
from precisionwrap.optim.state import int8_moments, layout
from precisionwrap.optim.state.layout import State
from precisionwrap.optim.state.restore import Saved, require_room, restored
from precisionwrap.policy import has_update_rule
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import low_bytes

FORMAT = 3
RECORD = "precisionwrap"
WRAPPER = "_precisionwrap_wrapper"  # on an inner optimizer, a weak reference to the one around it
WRAPPER_STATE = "_precisionwrap_state"  # that one's own state, if it was loaded before there was one
_HIDDEN, _CHECK = "hidden_bits", "hidden_bits_check"  # the check is the low byte of each visible weight

StateDict = dict[str, Any]


class _Home(NamedTuple):
    """One of the optimizer's parameters that belongs to a wrapped model."""

    position: int  # among all of the optimizer's parameters
    runtime: Runtime
    shard: Shard


@functools.cache
def watch() -> None:
    patching.intercept(inspect.unwrap(Optimizer.state_dict), _state_dict)
    patching.intercept(inspect.unwrap(Optimizer.load_state_dict), _load_state_dict)
    patching.intercept(torch_private.state_dict_helpers_check(), _check_helper)


def _state_dict(original: Callable[[Optimizer], StateDict], optimizer: Optimizer) -> StateDict:
    saved, homes, wrapper = original(optimizer), _homes(optimizer), _wrapper_of(optimizer)
    pieces = {str(h.position): [h.shard.start, h.shard.stop] for h in homes if _is_flat_piece(h.shard)}
    if wrapper is None and not pieces:
        return saved
    record = {"format": FORMAT, "pieces": pieces, "wrapper": wrapper and wrapper.own_state()}
    saved["param_groups"][0][RECORD] = json.dumps(record)
    ids = param_ids(saved)
    for position, _, shard in homes:
        if shard.hidden is not None:
            own = saved["state"][ids[position]] = dict(saved["state"].get(ids[position], {}))
            for key, values in ((_HIDDEN, shard.hidden), (_CHECK, low_bytes(shard))):
                own[key] = torch.empty_like(shard.param, dtype=torch.int8)
                shard.flat(own[key]).copy_(values)
    return saved


def _load_state_dict(original: Callable[..., None], optimizer: Optimizer, state_dict: StateDict) -> None:
    homes, groups = _homes(optimizer), [dict(group) for group in state_dict["param_groups"]]
    sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
    if not homes or sizes[0] != sizes[1]:  # torch names the difference
        original(optimizer, state_dict)
        return
    records = [json.loads(group.pop(RECORD)) for group in groups if RECORD in group]
    record = records[0] if records else {}
    ids, options = param_ids(state_dict), [group for group in groups for _ in group["params"]]
    for_torch, hidden = dict(state_dict["state"]), {}
    ours: dict[Tensor, State] = {}

    sharded = next((home.runtime for home in homes if home.runtime.backend.is_sharded), None)
    if sharded is not None:
        sharded.backend.meetings.meet("the optimizer's load_state_dict()")
    with nullcontext() if sharded is None else sharded.ranks.all.together():
        if record.get("format", FORMAT) > FORMAT:
            raise StateDictError(
                f"The optimizer's state has format {record['format']}. Upgrade precisionwrap."
            )
        for home in homes:
            own = dict(for_torch.pop(ids[home.position], {}))
            saved = _this_ranks_part(own, home, record)
            if _HIDDEN in saved.moments:
                hidden[home] = saved.moments.pop(_HIDDEN), saved.moments.pop(_CHECK)
                del own[_HIDDEN], own[_CHECK]
            if own and _torch_can_load(own, home):
                for_torch[ids[home.position]] = own
            elif own:
                require_room(home.shard, options[home.position])
                ours[home.shard.param] = restored(
                    saved, optimizer, options[home.position], home.runtime, home.shard
                )

    original(optimizer, {**state_dict, "state": for_torch, "param_groups": groups})
    optimizer.state.update(ours)
    for (_, runtime, shard), (bits, check) in hidden.items():
        runtime.offer_hidden_bits(shard, bits, check)
    if record.get("wrapper") and (wrapper := _wrapper_of(optimizer)) is not None:
        wrapper.load_own_state(record["wrapper"])
    elif record.get("wrapper"):
        vars(optimizer)[WRAPPER_STATE] = record["wrapper"]


def _this_ranks_part(own: State, home: _Home, record: dict[str, Any]) -> Saved:
    """The state may be whole, as plain torch and `ddp` save it, or just this rank's. Any other is refused."""
    position, runtime, shard = home
    piece = record.get("pieces", {}).get(str(position))
    if piece is not None and (piece != [shard.start, shard.stop] or not _is_flat_piece(shard)):
        raise StateDictError(
            f"The saved state of {shard.name} covers elements {piece[0]} to {piece[1]}, as fsdp1 saves it, but this "
            f"rank of {runtime.backend.config.name} holds {shard.start} to {shard.stop}. {OTHER_SHARD_WAY_OUT}"
        )
    # Format 2 did not record its pieces, so there only their sizes can be checked.
    may_be_piece = piece is not None or record.get("format", 2) == 2
    moments, rest, whole_v = {}, {}, None
    for key, value in own.items():
        if isinstance(value, Tensor):
            runtime.backend.require_own_part(value, shard)
        if _is_whole_moment(key, value, shard):
            moments[key] = _flat(value)[shard.start : shard.stop]
            whole_v = value if key == "exp_avg_sq" else whole_v
        elif layout.is_moment(key, value, shard.param) and (may_be_piece or is_distributed(value)):
            moments[key] = _flat(shard.unwrap(value))
        elif key in ("exp_avg", "momentum_buffer") and value is not None:
            raise StateDictError(
                f"The saved {key} of {shard.name} has shape {list(value.shape)}, which fits neither the weight, "
                f"{list(shard.shape)}, nor this rank's part of it. {OTHER_SHARD_WAY_OUT}"
            )
        else:
            rest[key] = value
    if piece is not None or record.get("format") == 2:
        rest = layout.split(rest, shard)[1]
    return Saved(moments, rest, functools.partial(_largest, whole_v))


def _is_whole_moment(key: str, value: Any, shard: Shard) -> bool:
    return layout.is_moment(key, value, shard.shape) and not is_distributed(value)


def _flat(moment: Tensor) -> Tensor:
    return torchao.dequantised(moment).detach().reshape(-1)


def _largest(whole_v: Tensor | None) -> Tensor:
    if whole_v is None:
        raise StateDictError(
            "A shard of Adam's moments cannot be converted to 8 bits without the others. Load it under the policy "
            "that saved it, and call save_checkpoint, which loads under any."
        )
    return whole_v.max()


def _torch_can_load(own: State, home: _Home) -> bool:
    """Whether the state needs neither cutting nor another dtype than its weight's."""
    _, runtime, shard = home
    if has_update_rule(runtime.policy) or int8_moments.SPAN in own:
        return False
    is_in_shards = any(
        layout.is_moment(key, value, shard.param) and not _is_whole_moment(key, value, shard)
        for key, value in own.items()
    )
    return is_in_shards or not runtime.backend.is_sharded


def _is_flat_piece(shard: Shard) -> bool:
    return shard.param.shape != shard.shape


def _homes(optimizer: Optimizer) -> list[_Home]:
    homes = []
    for position, param in enumerate(params_of(optimizer)):
        if (runtime := registry.runtime_for(param)) is not None:
            homes.append(_Home(position, runtime, runtime.shard_of[id(param)]))
    return homes


def param_ids(state_dict: StateDict) -> list[Any]:
    """The key of each parameter's state, in the order of the groups."""
    return [key for group in state_dict["param_groups"] for key in group["params"]]


def _wrapper_of(optimizer: Optimizer) -> Any:
    reference = vars(optimizer).get(WRAPPER)
    return None if reference is None else reference()


def _check_helper(
    original: Callable[..., Any], model: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse, before anything is saved, what torch's `get_state_dict` and its kin would lose."""
    for optimizer in optimizers:
        homes = _homes(optimizer)
        if any(not home.runtime.backend.keeps_shapes for home in homes):
            cause = "take fsdp1's flat pieces of the optimizer's state for whole tensors"
        elif homes and getattr(kwargs.get("options"), "flatten_optimizer_state_dict", False):
            cause = "drop the loss scale and the hidden bits under flatten_optimizer_state_dict"
        else:
            continue
        raise PolicyError(
            f"torch's state-dict helpers would {cause}. Use save_checkpoint, which loads on any layout."
        )
    return original(model, optimizers, *args, **kwargs)
