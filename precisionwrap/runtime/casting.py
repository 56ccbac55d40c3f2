"""Casts at module boundaries: inputs of leaves, entry to and exit from kept modules, and fp32 outputs."""

import functools
import traceback
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from precisionwrap.internals import modules
from precisionwrap.internals.nested import (
    Arguments,
    map_arguments,
    map_tensors,
    map_through_tuples,
    tensors_in,
)
from precisionwrap.internals.torch_private import backward_id
from precisionwrap.numerics import products
from precisionwrap.plan.plan import Plan
from precisionwrap.policy import Policy
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.outside import guards


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return _cast(value, dtype)
    return map_tensors(lambda tensor: _cast(tensor, dtype), value)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype=dtype) if tensor.dtype != dtype and tensor.is_floating_point() else tensor


def install_casts(plan: Plan, policy: Policy, device: torch.device) -> None:
    # Hooks are shared functions that read their settings from the module. With a closure or a class for
    # each module, torch.compile would compile every block again.
    holders = {module for tensor in plan.params for module, _ in tensor.slots.values()}
    for module in holders | plan.casts_inputs.keys():
        vars(module)["_input_dtype_from"] = plan.casts_inputs.get(module)
        module.register_forward_pre_hook(_before_module, with_kwargs=True)
    for module, returns in plan.kept.items():
        vars(module).update(
            _returns={"caller": "caller", "compute": policy.compute_dtype, "fp32": None}[returns],
            _autocast_device=device.type if policy.autocast else None,
        )
        _wrap_forward(module)
    for linear in plan.fp32_outputs:
        for dtype in (torch.bfloat16, torch.float16):
            products.has_kernel(device, dtype)
        vars(linear)["forward"] = MethodType(_unrounded_forward, linear)
        vars(linear)["__getstate__"] = functools.partial(_plain_state, linear)
    for unit in plan.units[:-1]:
        unit.module.register_forward_pre_hook(_alias_inputs, with_kwargs=True)


def rewrap_kept(kept: Iterable[nn.Module]) -> None:
    """transformers gives a norm another method for its `forward` on every change of mode.

    Anything but a method is taken to be a wrapper that still calls ours.
    """
    for module in kept:
        if isinstance(module.forward, MethodType) and module.forward.__func__ is not _kept_forward:
            _wrap_forward(module)


def _wrap_forward(module: nn.Module) -> None:
    if getattr(module.forward, "func", None) is not _kept_forward:  # a copy of a wrapped model has ours
        vars(module).update(_own_forward=module.forward, forward=MethodType(_kept_forward, module))
        vars(module)["__getstate__"] = functools.partial(_picklable_state, module)


def _picklable_state(module: nn.Module) -> dict[str, Any]:
    """pickle finds a method by its name, and the module's class has none called `_kept_forward`."""
    state = type(module).__getstate__(module)
    del state["__getstate__"]
    if getattr(state["forward"], "__func__", None) is _kept_forward:
        state["forward"] = functools.partial(_kept_forward, module)
    return state


def _unrounded_forward(linear: nn.Linear, input: Tensor) -> Tensor:
    return products.unrounded_linear(input, linear.weight, linear.bias)


def _plain_state(linear: nn.Module) -> dict[str, Any]:
    """A copy or a pickle is outside the policy, so it gets its class's own forward back."""
    state = type(linear).__getstate__(linear)
    del state["__getstate__"], state["forward"]
    return state


def _before_module(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """The one hook before each module that has weights. It runs thousands of times a step, so it ends early."""
    if not is_dynamo_compiling() and (guard := guards.get(module)) is not None:
        if guard.backend.scope is not guard.scope or backward_id() != -1:
            guard.check()
        elif (
            len(args) == 1
            and not kwargs
            and isinstance(args[0], Tensor)
            and args[0].dtype is guard.input_dtype
        ):
            return None
    return None if module._input_dtype_from is None else _cast_inputs(module, args, kwargs)


def _cast_inputs(leaf: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    # The weight as it is seen now, so that a leaf called outside the model's forward still runs.
    weight: Any = leaf
    for part in leaf._input_dtype_from.split("."):  # type: ignore[operator]
        weight = getattr(weight, part)
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].dtype == weight.dtype:
        return None
    return map_arguments(lambda tensor: _cast(tensor, weight.dtype), args, kwargs)


def _kept_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not two hooks: they would have to store the caller's dtype, which compiled checkpointing forbids."""
    dtype = module._returns
    if len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].is_floating_point():
        callers: torch.dtype | None = args[0].dtype  # the usual call, which needs no walk through containers
        args = (args[0].float(),)
    else:
        floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        callers = floats[0].dtype if floats else None
        args, kwargs = map_arguments(lambda tensor: _cast(tensor, torch.float32), args, kwargs)
    if isinstance(dtype, str):
        dtype = callers
    if module._autocast_device is None:
        output = module._own_forward(*args, **kwargs)
    else:
        with torch.autocast(module._autocast_device, enabled=False):
            output = module._own_forward(*args, **kwargs)
    return output if dtype is None else cast_floats(output, dtype)


def _alias_inputs(unit: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Sum a unit's gradients to an input before they join other units', as FSDP2 does by itself."""
    return map_through_tuples(_alias, args, kwargs)


def _alias(value: Any) -> Any:
    return value.view_as(value) if isinstance(value, Tensor) and value.requires_grad else value


def explain_mismatch(error: RuntimeError, model: nn.Module, policy: Policy) -> None:
    """Add the module and the ways out to one of torch's dtype errors. Leave any other error alone."""
    text = str(error)
    lower = text.lower().partition("\n")[0]
    if (
        type(error) is not RuntimeError
        or "type" not in lower
        or not any(word in lower for word in ("float", "half"))
    ):
        return
    names = {id(module): name for name, module in modules.named_modules(model)}
    name, where = "", "the model"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if id(module := frame.f_locals.get("self")) in names:
            name = names[id(module)]
            where = f"{name or 'the root module'} ({type(module).__name__})"
    narrow = dtype_name(policy.compute_dtype)
    if policy.compute_dtype == torch.float32:
        way_out = (
            "The policy computes in float32, so look for a cast in the model, or an input of another dtype."
        )
    else:
        way_out = (
            f"Set `autocast: {narrow}` in the policy, to let torch cast each operation. If one side is a buffer, "
            f"`buffer_dtype: {narrow}` also works, but rounds every buffer, rotary tables too. "
            f'Or set `keep_fp32.names: ["{modules.starred(name) or "*"}"]`.'
        )
    # In the message, not in `__notes__`, which logging `str(error)` would drop.
    error.args = (
        f"{text}\nprecisionwrap: two dtypes met in {where}. Inputs are cast only on entry to a leaf module. {way_out}",
    )
