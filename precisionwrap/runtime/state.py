"""Whole tensors under the unwrapped model's names, out of shards and back into them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from precisionwrap.base.world import World
from precisionwrap.errors import PolicyError, some
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import store_whole


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """Whole CPU copies of the weights, in their storage dtypes, and of rank 0's buffers. Collective.

    With `rank0_only`, other ranks get an empty dict. For tests and small models; see `export` otherwise.
    """
    runtime = runtime_of(model)
    whole = {}
    for plan, tensor in _whole_tensors(runtime):
        if runtime.world.rank == 0 or not rank0_only:
            whole.update(dict.fromkeys(plan.saved_names, tensor.cpu()))
    return in_module_order(runtime, whole)


def in_module_order(runtime: Runtime, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The order of the unwrapped model's own state dict, by which moving averages pair their tensors."""
    return {name: tensors[name] for name in runtime.plan.saved_order if name in tensors}


def full_grads(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """Whole, unscaled CPU gradients of the trainable parameters, zero where there is none. Collective."""
    runtime = runtime_of(model)
    runtime.finalize()
    whole = {}
    for shard in runtime.shards():
        if shard.plan.trainable:
            grad = shard.grad
            piece = (
                torch.zeros_like(shard.local) if grad is None else grad / runtime.gradients.scale_of(shard)
            )
            tensor = shard.gather(piece, runtime.world)
            if runtime.world.rank == 0 or not rank0_only:
                whole[shard.name] = tensor.cpu()
    return whole


def _whole_tensors(runtime: Runtime) -> Iterator[tuple[TensorPlan, Tensor]]:
    for shard in runtime.shards():
        yield (
            shard.plan,
            shard.param.detach() if shard.plan.opaque else shard.gather(shard.local, runtime.world),
        )
    for plan in runtime.plan.buffers:
        if plan.saved_names:
            yield plan, rank0_buffer(plan, runtime.world)


def rank0_buffer(plan: TensorPlan, world: World) -> Tensor:
    buffer = plan.get().detach().clone(memory_format=torch.contiguous_format)
    world.broadcast(buffer)
    return buffer


@torch.no_grad()
def load_whole(runtime: Runtime, tensors: Mapping[str, Tensor], strict: bool) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected names. Changes nothing if it raises."""
    runtime.refuse_while_applied("load_state_dict()")
    plans = {name: plan for plan in runtime.plan.tensors for name in plan.saved_names}
    found = {plan: tensors[name] for name, plan in plans.items() if name in tensors}
    missing = [name for name, plan in plans.items() if plan not in found]
    unexpected = [name for name in tensors if name not in plans]
    if strict and (missing or unexpected):
        raise PolicyError(
            f"The state dict lacks [{some(missing)}] and has the unknown [{some(unexpected)}]. "
            "Pass strict=False to load the rest."
        )
    for plan, tensor in found.items():
        if tensor.shape != plan.shape:
            raise PolicyError(
                f"{plan.name} has shape {list(plan.shape)}, but {list(tensor.shape)} was given."
            )
    runtime.release()
    runtime.reloads += 1
    shards: dict[TensorPlan, Shard] = {shard.plan: shard for shard in runtime.shards()}
    for plan, tensor in found.items():
        if plan.is_buffer or plan.quantised:
            plan.get().copy_(tensor)
        else:
            store_whole(shards[plan], tensor, runtime.draw)
    runtime.backend.note_change([shards[plan] for plan in found if plan in shards and plan.trainable])
    return missing, unexpected
