"""Clipping by hand, ahead of `step()` or in a loop with a stock optimizer."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from precisionwrap.base import torch_private
from precisionwrap.optim.norm import joint_norm, measure
from precisionwrap.policy import fields
from precisionwrap.runtime import registry
from precisionwrap.runtime.gradients import Measurement
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard

EPSILON = 1e-6  # as in torch's clip_grad_norm_
_WAY_OUT = "Leave it out: clip.max_growth bounds each tensor instead."


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float | None = None, norm_type: float | None = None
) -> Tensor:
    """Unscale and clip the gradients now. Returns their norm before clipping: fp32, and equal on all ranks.

    `None` means the policy's value, and `step()` does not clip again. `max_norm=math.inf` only measures, and
    leaves the clipping to `step()`. Collective.
    """
    runtime = runtime_of(model)
    clip = runtime.policy.clip
    max_norm = (clip.max_norm or math.inf) if max_norm is None else fields.positive("max_norm", max_norm)
    norm_type = clip.norm_type if norm_type is None else fields.positive("norm_type", norm_type)

    measured = clip_by_norm([runtime], runtime.gradients.trainable, max_norm, norm_type)
    return measured.norm.to(torch.float32, copy=True)


@torch.no_grad()
def clip_by_norm(
    runtimes: Sequence[Runtime], shards: list[Shard], max_norm: float, norm_type: float
) -> Measurement:
    """Unscale and clip some gradients of these models, by their joint norm."""
    for runtime in runtimes:
        if max_norm < math.inf or norm_type != runtime.policy.clip.norm_type:
            runtime.gradients.early.refuse("Clipping", shards, _WAY_OUT)
        runtime.finalize()
    measured = measure(runtimes, set(shards), norm_type)
    # The gradients that update_in_backward has freed still count.
    used_up = [r.gradients.early.used_up for r in runtimes]
    if norms := [by_shard[shard] for by_shard in used_up for shard in shards if shard in by_shard]:
        measured = dataclasses.replace(
            measured, norm=joint_norm(torch.stack([measured.norm, *norms]), norm_type)
        )
    grads = [grad for shard in shards if (grad := shard.grad) is not None]
    if grads and (max_norm < math.inf or measured.loss_scale != 1):
        # A non-finite gradient is left for the step to find.
        shrink = (max_norm / (measured.norm + EPSILON)).clamp(max=1).nan_to_num(1)
        multiply_(grads, (shrink / measured.loss_scale).float())
    for runtime in runtimes:
        runtime.gradients.mark_unscaled(shards)
        if max_norm < math.inf:
            runtime.gradients.mark_clipped(shards, measured)
    return measured


def multiply_(grads: Sequence[Tensor], factor: Tensor) -> None:
    """Multiply flat gradients by an fp32 scalar, and round each product once."""
    # Beside a 16-bit tensor, a GPU first rounds a factor with no dimensions to 16 bits, which may leave zero.
    # One with a dimension is not rounded. A CPU needs no such care, and would widen the whole gradient.
    together = []
    for grad in grads:
        if grad.is_cpu or grad.itemsize >= factor.itemsize:
            together.append(grad)
        else:
            grad.mul_(factor.view(1))
    if together:
        torch_private.foreach_mul_(together, factor)


@torch.no_grad()
def clip_by_value(runtimes: Sequence[Runtime], shards: list[Shard], limit: float) -> None:
    """Unscale and clamp. The gradients are measured first, since clamping would hide an overflow from the step."""
    for runtime in runtimes:
        runtime.gradients.early.refuse("Clipping", shards, _WAY_OUT)
    measured = clip_by_norm(runtimes, shards, math.inf, runtimes[0].policy.clip.norm_type)
    for shard in shards:
        if (grad := shard.grad) is not None:
            grad.clamp_(-limit, limit)
    for runtime in runtimes:
        runtime.gradients.mark_clipped(shards, measured)


@functools.cache
def watch_torch_clipping() -> None:
    """Under `update_in_backward`, torch's own `clip_grad_norm_` would find no gradients and report a norm of 0."""
    torch_private.before_torch_clips(_refuse_if_used_up)


def _refuse_if_used_up(params: list[Tensor]) -> None:
    chosen = {id(param) for param in params}
    for runtime in filter(None, dict.fromkeys(map(registry.runtime_for, params))):
        runtime.gradients.early.refuse(
            "torch's clip_grad_norm_",
            (shard for shard in runtime.gradients.trainable if id(shard.param) in chosen),
            f"{_WAY_OUT} optimizer.last_step has the norm.",
        )
