"""The module that `wrap_model` returns."""

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, Self

from torch import Tensor, nn

from precisionwrap.internals import modules, torch_private
from precisionwrap.runtime import entry, moves
from precisionwrap.runtime.runtime import ATTRIBUTE, Runtime


class WrappedModel(nn.Module):
    """Runs the model under its policy, and otherwise stands in for it: same children, names and attributes."""

    _runtime: Runtime

    def __init__(self, runtime: Runtime) -> None:
        training = runtime.model.training
        vars(self).update({"_runtime": runtime, ATTRIBUTE: runtime})
        super().__init__()
        self.training = training
        torch_private.share_members(self, torch_private.uncompiled(runtime.model))
        vars(self)["forward"] = _with_signature(self.forward, torch_private.uncompiled(runtime.model).forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        if runtime.running:  # other code has put its own forward around this one
            return runtime.cast_output(runtime.model(*args, **kwargs))
        return runtime.run(runtime.model, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_runtime":
            raise AttributeError(name)
        runtime = self._runtime
        if name == "module" and not hasattr(runtime.model, name):  # as on torch's DDP
            return runtime.model
        # Other code may have replaced one of the model's entries, so what is found gets an entry of its own.
        return entry.under_policy(runtime, name, getattr(runtime.model, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward":
            entering = functools.partial(entry.call, self, value)
            vars(self)[name] = functools.update_wrapper(entering, value, updated=())
        elif "_runtime" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._runtime.model, name, value)

    def __repr__(self) -> str:
        return f"WrappedModel({self._runtime.model!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """A copy or a pickle is a plain model, outside the policy."""
        return copy.deepcopy(self._runtime.model, memo)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ((self._runtime.model,), 0)

    @property
    def training(self) -> bool:
        return self._runtime.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._runtime.model.training = mode

    def train(self, mode: bool = True) -> Self:
        self._runtime.backend.root.train(mode)
        return self

    def no_sync(self) -> AbstractContextManager[None]:
        """`no_sync(model)`, under the name that torch's DDP has for it."""
        return self._runtime.gradients.without_sync()

    def zero_grad(self, set_to_none: bool = True) -> None:
        with self._runtime.gradients.clearing(self._runtime.shards()):
            super().zero_grad(set_to_none)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """The stored parameters, whatever a backend has put in the modules for now."""
        for shard in self._runtime.shards():
            for name in _names(shard.plan.slots, recurse, remove_duplicate):
                yield f"{prefix}.{name}" if prefix else name, shard.param

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        for buffer, slots in modules.held(self._runtime.model, buffers=True):
            for name in _names(slots, recurse, remove_duplicate):
                yield f"{prefix}.{name}" if prefix else name, buffer

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own, with whole tensors under the unwrapped names. Collective on a sharded backend."""
        return self._runtime.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Takes whole tensors, and keeps this rank's part of each."""
        return self._runtime.model.load_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moves.move(self._runtime.model, fn, recurse)
        return self


def _with_signature(method: Any, model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Trainers read `forward`'s signature to choose the columns of a batch."""
    function = method.__func__

    def forward(self: WrappedModel, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    with contextlib.suppress(ValueError):  # a forward written in C++ has none
        signature = inspect.signature(model_forward)
        first = inspect.Parameter("_self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    return MethodType(forward, method.__self__)


def _names(slots: Mapping[str, object], recurse: bool, remove_duplicate: bool) -> list[str]:
    names = [name for name in slots if recurse or "." not in name]
    return names[:1] if remove_duplicate else names
