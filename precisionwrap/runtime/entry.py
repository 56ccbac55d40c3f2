"""Leading calls of the user's own object into the policy.

The entries are attributes of the object, so its class stays as it is. Each looks up the runtime when it is
called, and a copy of the object has none, so a copy's entries only pass the call on.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn

from precisionwrap.errors import PolicyError, closest
from precisionwrap.internals import modules, torch_private
from precisionwrap.model_libraries import peft
from precisionwrap.packed.placeholder import MERGE_WAY_OUT
from precisionwrap.runtime.runtime import ATTRIBUTE, Runtime

Handler = Callable[..., Any]  # takes the model, the function that it replaces, and the call's arguments
_SAVING, _MERGING = ("save_pretrained", "push_to_hub"), ("merge_and_unload", "merge_adapter")


def check_methods(model: nn.Module, methods: str | Iterable[str]) -> tuple[str, ...]:
    names = (methods,) if isinstance(methods, str) else tuple(methods)
    for name in names:
        if not isinstance(name, str):
            raise PolicyError(f'methods has {name!r}. Give names, as in methods=["encode"].')
        found, kind = getattr(model, name, None), type(modules.unwrapped(model))
        if isinstance(found, nn.Module):
            raise PolicyError(
                f'methods has "{name}", which is a submodule of {kind.__name__}. '
                "Give the model a method that calls it, and name that."
            )
        if not callable(found):
            own = [other for other in dir(kind) if inspect.isfunction(getattr(kind, other, None))]
            raise PolicyError(
                f'methods has "{name}", but {kind.__name__} has no such method.{closest(name, own)}'
            )
    return names


def install_entries(runtime: Runtime, methods: tuple[str, ...]) -> None:
    model = runtime.model
    vars(model)[ATTRIBUTE] = runtime
    runtime.called_from_inside = dict.fromkeys(methods, False)
    # `model(...)` has an entry of its own, which holds even if other code replaces `forward`.
    handlers: dict[str, Handler] = dict.fromkeys((*torch_private.CALL_ATTRIBUTES, "forward"), call)
    handlers |= {"generate": _generate, "zero_grad": _zero_grad}
    handlers |= {"state_dict": _state_dict, "load_state_dict": _load_state_dict}
    if runtime.backend.is_sharded:
        handlers |= dict.fromkeys((*_SAVING, *_MERGING), _refuse_on_shards)
    elif runtime.packed:
        handlers |= dict.fromkeys(_SAVING, _save_packed) | dict.fromkeys(_MERGING, _refuse_merging)
    if not runtime.backend.keeps_shapes:
        handlers |= dict.fromkeys(("named_parameters", "named_buffers"), _without_wrapper_names)
    handlers |= {name: functools.partial(_call_method, name) for name in methods if name != "forward"}
    for name, handler in handlers.items():
        own = getattr(model, name, None)
        if callable(own) and not isinstance(own, nn.Module):
            vars(model)[name] = _entry(model, name, own, handler)


def under_policy(runtime: Runtime, name: str, value: Any) -> Any:
    """`value`, an attribute of the model, with an entry before it if it is `generate` or one of `methods`."""
    if name not in runtime.called_from_inside and (name != "generate" or isinstance(value, nn.Module)):
        return value
    handler = call if name in runtime.called_from_inside else _generate
    return functools.update_wrapper(functools.partial(handler, runtime.model, value), value, updated=())


def call(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    if runtime is None or runtime.running:
        return function(*args, **kwargs)
    return runtime.run(function, args, kwargs)


def _call_method(
    name: str, model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    if runtime is not None and not torch.compiler.is_compiling():
        # A recomputation must be what the first call was: a part of forward, or a call of its own.
        if not torch_private.in_backward():
            runtime.called_from_inside[name] = runtime.running
        elif runtime.called_from_inside.get(name):
            return function(*args, **kwargs)
    return call(model, function, *args, **kwargs)


def _generate(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    with torch.set_grad_enabled(torch.is_grad_enabled() and (runtime is None or runtime.running)):
        return call(model, function, *args, **kwargs)


def _zero_grad(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    runtime = getattr(model, ATTRIBUTE)
    with nullcontext() if runtime is None else runtime.gradients.clearing(runtime.shards()):
        function(*args, **kwargs)


def _state_dict(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    return (
        function(*args, **kwargs) if runtime is None else runtime.state_dicts.save(function, *args, **kwargs)
    )


def _load_state_dict(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    return (
        function(*args, **kwargs) if runtime is None else runtime.state_dicts.load(function, *args, **kwargs)
    )


def _refuse_on_shards(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is not None:  # the caller has gathered the weights
        return function(*args, **kwargs)
    raise PolicyError(
        "This rank holds only shards of the model. On every rank, call export(model, path), or under a Trainer "
        'trainer.save_model(path). To merge adapters, load that folder with peft. Or pass backend="ddp".'
    )


def _save_packed(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    runtime = getattr(model, ATTRIBUTE)
    saves_adapters = runtime is not None and peft.holds_adapters(modules.unwrapped(model))
    with runtime.state_dicts.for_adapters_only() if saves_adapters else nullcontext():
        return function(*args, **kwargs)


def _refuse_merging(model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if getattr(model, ATTRIBUTE) is None:  # a copy, whose weights are plain
        return function(*args, **kwargs)
    raise PolicyError(
        f"The weights that frozen_dtype has packed cannot take an adapter's update. {MERGE_WAY_OUT}"
    )


def _without_wrapper_names(
    model: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    for name, tensor in function(*args, **kwargs):
        yield modules.clean(name), tensor


def _entry(model: nn.Module, name: str, own: Any, handler: Handler) -> Callable[..., Any]:
    """What stands in for `own`. It shows the same signature, and can be copied and pickled as `own` can."""
    if inspect.ismethod(own) and own.__self__ is model:
        return _method_entry(model, name, own.__func__, handler)
    # Any other callable, such as the `partial` that accelerate's hooks put in place of `forward`.
    return functools.update_wrapper(functools.partial(handler, model, own), own, updated=())


def _method_entry(
    model: nn.Module, name: str, function: Callable[..., Any], handler: Handler
) -> Callable[..., Any]:
    """A bound method, so that a copy of the model gets one that is bound to the copy."""
    is_the_objects_own = name in vars(model)

    @functools.wraps(function, updated=())
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A method of the class is looked up at each call, since other code may patch the class later.
        current = function if is_the_objects_own else getattr(type(self), name)
        return handler(self, MethodType(current, self), *args, **kwargs)

    method.__name__ = name  # pickle finds a bound method by it
    return MethodType(method, model)
