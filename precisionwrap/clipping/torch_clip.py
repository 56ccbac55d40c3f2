"""torch's own clipping functions, made exact for wrapped models.

Left to themselves they would see this rank's pieces, gradients that carry the loss scale, or none at all under
`update_in_backward`. Tensors of other models are handled as ever.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precisionwrap.clipping import clip
from precisionwrap.clipping.norm import joint_norm
from precisionwrap.errors import PolicyError
from precisionwrap.internals import patching, torch_private
from precisionwrap.policy import fields
from precisionwrap.runtime import registry
from precisionwrap.runtime.model_set import ModelSet
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard

Tensors = Tensor | Iterable[Tensor]
Original = Callable[..., Any]


class _Sorted(NamedTuple):
    """The tensors of one call."""

    runtimes: list[Runtime]
    shards: list[Shard]  # trainable ones of `runtimes`
    others: list[Tensor]


@functools.cache
def make_exact() -> None:
    handlers: dict[Any, patching.Handler] = {
        nn.utils.clip_grad_norm_: _clip_grad_norm,
        nn.utils.clip_grad_value_: _clip_grad_value,
        nn.utils.get_total_norm: _get_total_norm,
        nn.utils.clip_grads_with_norm_: _clip_grads_with_norm,
    }
    for function, handler in handlers.items():
        patching.intercept(inspect.unwrap(function), handler)  # inside torch's own `no_grad`


def _clip_grad_norm(
    original: Original,
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    runtimes, shards, others = _sort(parameters, lambda shard: shard.param)
    if not runtimes:
        # An empty generator is passed on as it is, since torch warns of one.
        return original(others or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    max_norm, norm_type = float(max_norm), fields.positive("norm_type", float(norm_type))
    models = ModelSet(runtimes)
    measured = clip.measure_for_clip(models, shards, norm_type, clips=max_norm < math.inf)
    other_grads = [param.grad for param in others if param.grad is not None]
    norm = _total(runtimes, measured.norm, other_grads, norm_type, error_if_nonfinite)
    clip.shrink(models, shards, measured, max_norm, norm)
    if other_grads:
        nn.utils.clip_grads_with_norm_(others, max_norm, norm.float(), foreach)
    return norm.to(torch.float32, copy=True)


def _get_total_norm(
    original: Original,
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    runtimes, shards, others = _sort(tensors, lambda shard: shard.param.grad)
    if not runtimes:
        return original(others, norm_type, error_if_nonfinite, foreach)
    norm_type = fields.positive("norm_type", float(norm_type))
    norm = clip.clip_by_norm(runtimes, shards, math.inf, norm_type)
    return _total(runtimes, norm, others, norm_type, error_if_nonfinite)


def _clip_grads_with_norm(
    original: Original, parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    runtimes, shards, others = _sort(parameters, lambda shard: shard.param)
    if runtimes:
        _refuse_scaled(runtimes, [param.grad for param in others if param.grad is not None])
        models = ModelSet(runtimes)
        measured = clip.measure_for_clip(models, shards, models.policy.clip.norm_type, clips=True)
        clip.shrink(models, shards, measured, float(max_norm), total_norm.to(measured.norm))
    original(others, max_norm, total_norm, foreach)


def _clip_grad_value(
    original: Original, parameters: Tensors, clip_value: float, foreach: bool | None = None
) -> None:
    runtimes, shards, others = _sort(parameters, lambda shard: shard.param)
    other_grads = [param.grad for param in others if param.grad is not None]
    if runtimes:
        _refuse_scaled(runtimes, other_grads)
        clip.clip_by_value(runtimes, shards, float(clip_value))
    if other_grads or not runtimes:
        original(others, clip_value, foreach)


def _sort(tensors: Tensors, tensor_of: Callable[[Shard], Tensor | None]) -> _Sorted:
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if torch_private.in_backward():  # a gradient hook clips what it has in hand
        return _Sorted([], [], listed)
    unclaimed = {id(tensor) for tensor in listed if tensor is not None}
    runtimes, shards = [], []
    for runtime in registry.runtimes():
        if own := [shard for shard in runtime.gradients.trainable if id(tensor_of(shard)) in unclaimed]:
            runtimes.append(runtime)
            shards += own
    unclaimed -= {id(tensor_of(shard)) for shard in shards}
    others = [tensor for tensor in listed if id(tensor) in unclaimed]
    for tensor in others:
        if name := registry.replaced_name(tensor):
            raise PolicyError(
                f"This clip was given {name} as it was before wrapping replaced it, which gets no gradient. "
                "Pass model.parameters() of the wrapped model, or use accelerator.clip_grad_norm_."
            )
    return _Sorted(runtimes, shards, others)


def _total(
    runtimes: list[Runtime], norm: Tensor, others: list[Tensor], norm_type: float, must_be_finite: bool
) -> Tensor:
    """`norm`, joined with that of gradients from outside the policy."""
    if others:
        _refuse_scaled(runtimes, others)
        theirs = nn.utils.get_total_norm(others, norm_type).to(norm)
        norm = joint_norm(torch.stack([norm, theirs]), norm_type)
    if must_be_finite and not norm.isfinite():
        raise RuntimeError("The gradients' total norm is non-finite, and error_if_nonfinite is set.")
    return norm


def _refuse_scaled(runtimes: list[Runtime], other_grads: list[Tensor]) -> None:
    if other_grads and any(runtime.policy.loss_scale is not None for runtime in runtimes):
        raise PolicyError(
            "This clip takes in a tensor from outside the wrapped model, whose gradient may still carry the "
            "policy's loss scale. Make it a parameter of the model, or wrap its module too."
        )
