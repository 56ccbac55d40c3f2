"""Refusing, before any weight changes, an optimizer that would not do what the policy says."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from precisionwrap.backends.edits import refuse_lost
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import tensors_in
from precisionwrap.model_libraries import torchao
from precisionwrap.optim import granularity, strays
from precisionwrap.policy import Policy
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime

_trusted = False


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def why_wrapper_is_needed(policy: Policy) -> str | None:
    return "loss_scale" if policy.loss_scale is not None else update_rule_setting(policy)


def update_rule_setting(policy: Policy) -> str | None:
    """The setting that gives a policy an update rule, as a message names it."""
    if policy.update != "nearest":
        return f"update: {policy.update}"
    return None if policy.state_dtype is None else "state_dtype"


def refuse_stale(param: Tensor) -> None:
    if name := registry.replaced_name(param):
        raise PolicyError(
            f"The optimizer holds {name} as it was before wrap_model replaced it, so its steps would change "
            "nothing. Build the optimizer after wrap_model, from the wrapped model's parameters."
        )


def is_of_bitsandbytes(optimizer: Optimizer) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)


def refuse_shape_dependent(optimizer: Optimizer, runtime: Runtime) -> None:
    """For an optimizer that is about to step the parameters themselves."""
    if runtime.backend.is_sharded and is_of_bitsandbytes(optimizer):
        raise PolicyError(
            f"bitsandbytes' {type(optimizer).__name__} cannot step {runtime.backend.config.name}'s shards. For 8-bit "
            'moments use torch.optim.AdamW under bf16_8bit, or keep this optimizer and pass backend="ddp".'
        )
    if runtime.backend.keeps_shapes or isinstance(optimizer, granularity.ELEMENTWISE):
        return
    if getattr(optimizer, "elementwise", torchao.is_its_optimizer(optimizer)):
        return
    if granularity.granularity_of(optimizer) is granularity.Granularity.PER_TENSOR:
        way_out = "Write `optimizer = wrap_optimizer(optimizer, model)`, which shows it whole tensors."
    else:
        way_out = (
            "Set `optimizer.elementwise = True` if it does not. If each tensor's update depends on that tensor "
            "alone, set `optimizer.per_tensor = True` and use wrap_optimizer. Otherwise use fsdp2 or ddp."
        )
    raise PolicyError(
        f"{type(optimizer).__name__} may depend on each weight's shape, but {runtime.backend.config.name} "
        f"shows it flat pieces. {way_out}"
    )


def refuse_lost_decay(optimizer: Optimizer, runtimes: Iterable[Runtime]) -> None:
    """Groups that were chosen by the shapes of flat pieces leave the one that decays empty."""
    decaying = [group for group in optimizer.param_groups if group.get("weight_decay")]
    if not decaying or any(group["params"] for group in decaying):
        return
    held = {id(param) for param in params_of(optimizer)}
    for runtime in runtimes:
        for shard in runtime.gradients.trainable:
            if id(shard.param) in held and len(shard.shape) >= 2 and shard.param.shape != shard.shape:
                raise PolicyError(
                    f"The optimizer's group with weight_decay is empty, so {shard.name} would not decay. On "
                    f"{runtime.backend.config.name} every parameter is a flat piece, and a choice by its shape "
                    "finds no matrix. Use param_groups(model, weight_decay), choose by name, or use fsdp2."
                )


def refuse_unscaled_backward(runtime: Runtime) -> None:
    if runtime.policy.loss_scale is not None and runtime.gradients.from_plain_backward:
        raise PolicyError(
            "The policy has loss_scale, but these gradients come from loss.backward(). "
            "Call optimizer.backward(loss) in its place."
        )


def refuse_backward_to_shards(inputs: Any, runtime: Runtime) -> None:
    if runtime.backend.is_sharded and any(registry.runtime_for(t) is runtime for t in tensors_in(inputs)):
        raise PolicyError(
            f"backward(inputs=...) names parameters, but on {runtime.backend.config.name} they are shards that "
            "no gradient reaches directly. Leave inputs out, or use ddp."
        )


def refuse_step_in_backward(runtime: Runtime) -> None:
    if not torch_private.in_backward():
        return
    if not runtime.backend.is_alone:
        raise PolicyError(
            "An optimizer was stepped from a gradient hook, before ranks have averaged the gradients. "
            "Step it after backward."
        )
    runtime.outside.warn_once(
        "An optimizer was stepped from a gradient hook, so the policy's clipping and its sum over "
        "micro-batches do not apply. Step it after backward."
    )


@contextmanager
def trusted() -> Iterator[None]:
    """Around the steps that our own optimizer asks of its inner ones."""
    global _trusted
    before, _trusted = _trusted, True
    try:
        yield
    finally:
        _trusted = before


@functools.cache
def watch_stock_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if _trusted or getattr(optimizer, "follows_policy", False):
        return
    runtimes: dict[Runtime, None] = {}
    for param in params_of(optimizer):
        if runtime := registry.runtime_for(param):
            runtimes[runtime] = None
        else:
            refuse_stale(param)
            strays.refuse_scaled_gradient(optimizer, param)
    for runtime in runtimes:
        if cause := why_wrapper_is_needed(runtime.policy):
            backward = ", and call `optimizer.backward(loss)`" if runtime.policy.loss_scale else ""
            raise PolicyError(
                f"The policy has {cause}, which {type(optimizer).__name__}.step() would ignore. Write "
                f"`optimizer = wrap_optimizer(optimizer, model)`{backward}. Step what that returns, not the "
                "optimizer inside it."
            )
        refuse_shape_dependent(optimizer, runtime)
        refuse_lost_decay(optimizer, [runtime])
        refuse_step_in_backward(runtime)
        refuse_lost(runtime.backend.edits.take_lost())
        runtime.refuse_while_applied("optimizer.step()")
    for runtime in runtimes:
        runtime.optimizers.setdefault(optimizer, False)
        runtime.before_step()
        held = {id(param) for param in params_of(optimizer)}
        if not torch_private.in_backward():
            runtime.note_step_of({shard for shard in runtime.gradients.trainable if id(shard.param) in held})
        runtime.gradients.mark_stepped(())
