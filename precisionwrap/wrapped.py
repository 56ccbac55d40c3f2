"""The module that `wrap_model` returns."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from precisionwrap.base import torch_private
from precisionwrap.errors import PolicyError
from precisionwrap.runtime import entry, state
from precisionwrap.runtime.runtime import ATTRIBUTE, Runtime, runtime_of


class WrappedModel(nn.Module):
    """Runs the model under its policy, and otherwise stands in for it: same children, names and attributes."""

    _runtime: Runtime

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.training = runtime.model.training
        torch_private.share_members(self, torch_private.uncompiled(runtime.model))
        vars(self).update({"_runtime": runtime, ATTRIBUTE: runtime})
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
        value = getattr(runtime.model, name)
        if name in ("save_pretrained", "push_to_hub") and runtime.backend.is_sharded:
            return _refuse_to_save
        return entry.under_policy(runtime, name, value)  # in case other code has replaced the entry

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

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise PolicyError(
            "A wrapped model cannot be copied or pickled. Copy the model before wrap_model, "
            "or save it with save_checkpoint or export."
        )

    def train(self, mode: bool = True) -> Self:
        self._runtime.backend.root.train(mode)
        self.training = mode
        return self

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
        for buffer in self._runtime.plan.buffers:
            for name in _names(buffer.slots, recurse, remove_duplicate):
                yield f"{prefix}.{name}" if prefix else name, buffer.get()

    def state_dict(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        """Whole tensors under the unwrapped names. On a sharded backend this is `full_state_dict`: collective."""
        runtime = self._runtime
        destination = OrderedDict() if destination is None else destination
        if runtime.backend.is_sharded:
            tensors = state.full_state_dict(self)
        else:
            tensors = {name: t.get().detach() for t in runtime.plan.tensors for name in t.saved_names}
            tensors = state.in_module_order(runtime, tensors)
        destination.update({prefix + name: tensor for name, tensor in tensors.items()})
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Copy this rank's part of whole tensors."""
        if assign:
            raise PolicyError("assign=True would replace the wrapped parameters. Leave it out.")
        return torch_private.IncompatibleKeys(*state.load_whole(self._runtime, state_dict, strict))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for dtype in (torch.float32, torch.bfloat16):
            before = torch.empty(0, dtype=dtype, device=self._runtime.world.device)
            after = fn(before)
            if (after.dtype, after.device) != (before.dtype, before.device):
                raise PolicyError(
                    f"A wrapped model cannot move to {after.dtype} on {after.device}: its policy decides "
                    f"the dtypes, and it is on {before.device} already. Remove the call."
                )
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


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise PolicyError("This rank holds only shards of the model. Call export(model, path) on every rank.")


def guard_original(wrapped: WrappedModel) -> None:
    """Have the user's own object treat state dicts and moves as the wrapped model does.

    Its own state dict, or a submodule's, would hold this rank's shards, and saving that would lose the rest of
    the model without a word.
    """
    runtime = runtime_of(wrapped)

    def apply(fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        wrapped._apply(fn)  # `to(device)` does nothing, and any real move is an error
        return runtime.model

    vars(runtime.model).update(
        state_dict=wrapped.state_dict, load_state_dict=wrapped.load_state_dict, _apply=apply
    )
    for module, shards in runtime.outside.weights.items():
        if any(shard.plan.whole is None for shard in shards):
            module.register_state_dict_pre_hook(_refuse_state_dict)


def _refuse_state_dict(*args: Any, **kwargs: Any) -> NoReturn:
    raise PolicyError(
        "This rank holds only shards of this part of the model. Call state_dict() of the whole model on every "
        "rank, or save the whole model and load it again."
    )
