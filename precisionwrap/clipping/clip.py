"""Clipping by the loop, ahead of `step()` or with a stock optimizer, and whether the step adds a clip."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import ASGD, SGD, Optimizer

from precisionwrap.clipping.norm import joint_norm, measure
from precisionwrap.gradients.state import Measurement
from precisionwrap.internals import torch_private
from precisionwrap.policy import fields
from precisionwrap.runtime.runtime import Runtime, runtime_of
from precisionwrap.shards.shard import Shard

EPSILON = 1e-6  # as in torch's clip_grad_norm_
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


def limit_of_step(runtimes: Sequence[Runtime], optimizers: Collection[Optimizer]) -> float:
    """The norm to which the wrapped `step()` clips the gradients that the loop has not clipped."""
    clip = runtimes[0].policy.clip
    return math.inf if clip.max_norm == "auto" and why_auto_adds_no_clip(runtimes, optimizers) else clip.limit


@torch.no_grad()
def clip_by_norm(
    runtimes: Sequence[Runtime], shards: list[Shard], max_norm: float, norm_type: float
) -> Tensor:
    """Unscale and clip some gradients of these models, by their joint norm, which is returned."""
    measured = measure_for_clip(runtimes, shards, norm_type, clips=max_norm < math.inf)
    shrink(runtimes, shards, measured, max_norm, measured.norm)
    return measured.norm.to(torch.float32, copy=True)


@torch.no_grad()
def clip_by_value(runtimes: Sequence[Runtime], shards: list[Shard], limit: float) -> None:
    """Unscale and clamp. The gradients are measured first, since clamping would hide an overflow from the step."""
    measured = measure_for_clip(runtimes, shards, runtimes[0].policy.clip.norm_type, clips=True)
    shrink(runtimes, shards, measured, math.inf, measured.norm)
    for shard in shards:
        if (grad := shard.grad) is not None:
            grad.clamp_(-limit, limit)
    _mark_clipped(runtimes, shards, measured)


def measure_for_clip(
    runtimes: Sequence[Runtime], shards: list[Shard], norm_type: float, *, clips: bool
) -> Measurement:
    """Make the gradients ready, and take their norm. Unless it `clips`, one rank of `ddp` may do so alone."""
    for runtime in runtimes:
        if clips or norm_type != runtime.policy.clip.norm_type:
            runtime.gradients.early.refuse("Clipping", shards, _WAY_OUT)
        runtime.finalize()
    alone = not clips and not any(runtime.backend.is_sharded for runtime in runtimes)
    measured = measure(runtimes, set(shards), norm_type, alone=alone)
    # The gradients that update_in_backward has freed still count.
    norms = [measured.norm]
    for runtime in runtimes:
        used_up = runtime.gradients.early.used_up
        norms += [used_up[shard] for shard in shards if shard in used_up]
    if len(norms) == 1:
        return measured
    return dataclasses.replace(measured, norm=joint_norm(torch.stack(norms), norm_type))


def shrink(
    runtimes: Sequence[Runtime], shards: list[Shard], measured: Measurement, max_norm: float, norm: Tensor
) -> None:
    """Unscale the gradients that were just measured, and shrink them as far as `norm` exceeds `max_norm`."""
    grads = [grad for shard in shards if (grad := shard.grad) is not None]
    if grads and (max_norm < math.inf or measured.loss_scale != 1):
        # A non-finite gradient is left for the step to find.
        factor = (max_norm / (norm + EPSILON)).clamp(max=1).nan_to_num(1)
        multiply_(grads, (factor / measured.loss_scale).float())
    for runtime in runtimes:
        runtime.gradients.mark_unscaled(shards)
    if max_norm < math.inf:
        _mark_clipped(runtimes, shards, measured)


def _mark_clipped(runtimes: Sequence[Runtime], shards: list[Shard], measured: Measurement) -> None:
    chosen = set(shards)
    for runtime in runtimes:
        if own := [shard for shard in runtime.gradients.trainable if shard in chosen]:
            runtime.gradients.mark_clipped(own, measured)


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
