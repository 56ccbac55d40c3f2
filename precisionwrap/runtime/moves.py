"""`.to()`, `.float()` and their kin, on a wrapped model or any part of it, and copies of one that is sharded."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.packed.placeholder import PackedWeight
from precisionwrap.plan.plan import channels_last_format
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision

Move = Callable[[Tensor], Tensor]


def guard(runtime: Runtime) -> None:
    held = {module for shard in runtime.shards() for module, _ in shard.plan.slots.values()}
    for module in {*held, runtime.model}:
        vars(module)["_apply"] = functools.partial(move, module)
    if runtime.backend.is_sharded:
        for module in runtime.model.modules():
            if not held.isdisjoint(module.modules()):
                vars(module).update(__deepcopy__=refuse_copy, __reduce_ex__=refuse_copy)


def move(module: nn.Module, function: Move, recurse: bool = True) -> nn.Module:
    """Stands in for `Module._apply`, through which every move and cast goes."""
    runtime = registry.runtime_for(module)
    # A copy of the model has no runtime. Inside forward, a model may cast the copies that it sees.
    if runtime is None or runtime.running or torch_private.in_backward():
        if runtime is not None:
            runtime.outside.forget_input_dtypes()
        return (
            type(module)._apply(module, function) if recurse else type(module)._apply(module, function, False)
        )
    inside = set(module.modules()) if recurse else {module}
    shards = [s for s in runtime.shards() if any(m in inside for m, _ in s.plan.slots.values())]
    stored = {shard.plan.storage for shard in shards if not shard.plan.came_quantised}
    results = {
        dtype: function(torch.empty(0, dtype=dtype, device=runtime.device))
        for dtype in stored or [torch.int8]
    }
    for dtype, result in results.items():
        widens = result.dtype == torch.float32 and not runtime.backend.is_sharded
        if result.device != runtime.device or not (result.dtype == dtype or widens):
            raise PolicyError(
                f"A wrapped model cannot move to {result.dtype} on {result.device}: its policy decides the dtypes, "
                f"and it is on {runtime.device} already. Remove the call. To save it in another dtype, "
                "call export(model, path, dtype)."
            )
    for shard in shards:
        if not shard.plan.came_quantised and results[shard.plan.storage].dtype != shard.plan.storage:
            _widen(runtime, shard)
        if len(shard.shape) in (4, 5) and not runtime.backend.is_sharded:
            _follow_memory_format(runtime, shard, function)
    return module


def _follow_memory_format(runtime: Runtime, shard: Shard, function: Move) -> None:
    """As in `.to(memory_format=torch.channels_last)`. The stored weight stays contiguous, and its copy follows."""
    plan = shard.plan
    before = plan.memory_format or torch.contiguous_format
    probe = torch.empty(
        [2] * len(plan.shape), dtype=plan.storage, device=runtime.device, memory_format=before
    )
    plan.memory_format = channels_last_format(function(probe))
    runtime.backend.caster.manage(shard)


def _widen(runtime: Runtime, shard: Shard) -> None:
    """Store a weight in fp32, with its hidden bits. Forward sees what it saw before, but training is over."""
    runtime.refuse_while_applied("A cast")
    if isinstance(shard.param, PackedWeight):  # it stays packed, and only shows its values in fp32
        shard.param.show_as(torch.float32)
    else:
        values = full_precision(shard.local, shard.hidden).float().view(shard.shape)
        grad, shard.param.grad = shard.param.grad, None
        shard.param.data = values
        shard.param.grad = None if grad is None else grad.float()
    shard.plan.storage, shard.plan.hidden_bits, shard.hidden = torch.float32, False, None
    runtime.backend.caster.manage(shard)
    runtime.was_widened = True


def refuse_copy(*_: Any) -> NoReturn:
    raise PolicyError(
        "This rank holds only shards of the model, so it cannot be copied or pickled. Copy the model before "
        "wrap_model, use Ema for an average, or save it with save_checkpoint or export."
    )
