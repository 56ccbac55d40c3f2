"""Clipping by the loop, ahead of `step()` or with a stock optimizer, and whether the step adds a clip."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from typing import overload

import torch
from torch import Tensor, nn
from torch.optim import ASGD, SGD, Optimizer

from precisionwrap.clipping.norm import joint_norm, measure
from precisionwrap.gradients.state import Measurement
from precisionwrap.internals import torch_private
from precisionwrap.policy import fields
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard

_EPSILON = 1e-6  # as in torch's clip_grad_norm_
_WAY_OUT = "Leave it out: clip.max_growth bounds each tensor instead, and optimizer.last_step has the norm."


@torch.no_grad()
def clip_grad_norm_(
    model: nn.Module, max_norm: float | None = None, norm_type: float | None = None
) -> Tensor:
    """Unscale and clip the gradients now. Returns their norm before clipping: fp32, and equal on all ranks.

    `None` means the policy's value, which is 1.0 under `auto`, and `step()` does not clip again.
    `max_norm=math.inf` only measures, and leaves the clipping to `step()`. Collective.
    """
    runtime = runtime_of(model)
    clip = runtime.policy.clip
    max_norm = clip.limit if max_norm is None else fields.positive("max_norm", max_norm)
    norm_type = clip.norm_type if norm_type is None else fields.positive("norm_type", norm_type)
    return clip_by_norm([runtime], runtime.gradients.trainable, max_norm, norm_type)


def why_auto_adds_no_clip(runtimes: Iterable[Runtime], optimizers: Collection[Optimizer]) -> str | None:
    if any(runtime.gradients.loop_clips for runtime in runtimes):
        return "clipping is left to the loop"
    for optimizer in optimizers:
        if isinstance(optimizer, SGD | ASGD):
            return f"under {type(optimizer).__name__} a clip would change the learning rate"
    return None


def limit_of_step(models: ModelSet, optimizers: Collection[Optimizer]) -> float:
    """The norm to which the wrapped `step()` clips the gradients that the loop has not clipped."""
    clip = models.policy.clip
    return math.inf if clip.max_norm == "auto" and why_auto_adds_no_clip(models, optimizers) else clip.limit


@overload
def clip_factor(max_norm: float, norm: float) -> float: ...
@overload
def clip_factor(max_norm: float, norm: Tensor) -> Tensor: ...
def clip_factor(max_norm: float, norm: float | Tensor) -> float | Tensor:
    """What brings a norm down to `max_norm`. It is 1 for a NaN, which is left for the step to find."""
    factor = max_norm / (norm + _EPSILON)
    return factor.clamp(max=1).nan_to_num(1) if isinstance(factor, Tensor) else min(1.0, factor)


@torch.no_grad()
def clip_by_norm(
    runtimes: Iterable[Runtime], shards: list[Shard], max_norm: float, norm_type: float
) -> Tensor:
    """Unscale and clip some gradients of these models, by their joint norm, which is returned."""
    models = ModelSet(runtimes)
    measured = measure_for_clip(models, shards, norm_type, clips=max_norm < math.inf)
    shrink(models, shards, measured, max_norm, measured.norm)
    return measured.norm.to(torch.float32, copy=True)


@torch.no_grad()
def clip_by_value(runtimes: Iterable[Runtime], shards: list[Shard], limit: float) -> None:
    """Unscale and clamp. The gradients are measured first, since clamping would hide an overflow from the step."""
    models = ModelSet(runtimes)
    measured = measure_for_clip(models, shards, models.policy.clip.norm_type, clips=True)
    shrink(models, shards, measured, math.inf, measured.norm)
    for shard in shards:
        if (grad := shard.grad) is not None:
            grad.clamp_(-limit, limit)
    models.mark_clipped(shards, measured)


def measure_for_clip(models: ModelSet, shards: list[Shard], norm_type: float, *, clips: bool) -> Measurement:
    """Make the gradients ready, and take their norm. Unless it `clips`, one rank of `ddp` may do so alone."""
    used_up_norms = []  # the gradients that update_in_backward has freed still count
    for runtime in models:
        early = runtime.gradients.early
        if clips or norm_type != runtime.policy.clip.norm_type:
            early.refuse("Clipping", shards, _WAY_OUT)
        runtime.finalize()
        used_up_norms += [early.used_up[shard] for shard in shards if shard in early.used_up]
    measured = measure(models, set(shards), norm_type, alone=not clips and not models.is_sharded)
    if not used_up_norms:
        return measured
    return dataclasses.replace(
        measured, norm=joint_norm(torch.stack([measured.norm, *used_up_norms]), norm_type)
    )


def shrink(
    models: ModelSet, shards: list[Shard], measured: Measurement, max_norm: float, norm: Tensor
) -> None:
    """Unscale the gradients that were just measured, and shrink them as far as `norm` exceeds `max_norm`."""
    clips = max_norm < math.inf
    if clips or measured.loss_scale != 1:
        grads = [grad for shard in shards if (grad := shard.grad) is not None]
        multiply_(grads, (clip_factor(max_norm, norm) / measured.loss_scale).float())
    models.mark_unscaled(shards)
    if clips:
        models.mark_clipped(shards, measured)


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
