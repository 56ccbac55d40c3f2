"""Whole tensors under the unwrapped model's names, out of their shards."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from precisionwrap.internals import modules, torch_private
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.runtime.runtime import Runtime, runtime_of


def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """Whole CPU copies of the weights, in their storage dtypes, and of rank 0's buffers. Collective.

    With `rank0_only`, other ranks get an empty dict. For tests and small models; see `export` otherwise.
    """
    runtime = runtime_of(model)
    runtime.backend.meetings.meet("full_state_dict()")
    runtime.plan.notice_buffers(runtime.model)
    whole = {}
    for plan, tensor in _whole_tensors(runtime):
        if runtime.ranks.all.rank == 0 or not rank0_only:
            whole.update(dict.fromkeys(plan.saved_names, tensor.cpu()))
    in_order = (
        f"{path}.{name}" if path else name
        for path, module in modules.named_modules(runtime.model)
        for name in (*torch_private.parameters_of(module), *torch_private.buffers_of(module))
    )
    return {name: whole[name] for name in in_order if name in whole} | whole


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
            tensor = shard.gather(piece, runtime.ranks.all)
            if runtime.ranks.all.rank == 0 or not rank0_only:
                whole[shard.name] = tensor.cpu()
    return whole


def _whole_tensors(runtime: Runtime) -> Iterator[tuple[TensorPlan, Tensor]]:
    for shard in runtime.shards():
        if shard.plan.packed:
            yield shard.plan, runtime.packed.read(shard.plan).view(shard.shape)
        elif shard.plan.opaque:
            yield shard.plan, shard.param.detach()
        else:
            yield shard.plan, shard.gather(shard.local, runtime.ranks.all)
    for plan in runtime.plan.buffers:
        if plan.saved_names:
            buffer = plan.get().detach().clone(memory_format=torch.contiguous_format)
            runtime.ranks.all.broadcast(buffer)
            yield plan, buffer
