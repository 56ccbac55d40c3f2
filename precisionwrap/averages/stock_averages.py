"""Moving averages that a script keeps with other libraries' tools, which would stand still in 16 bits.

Most start from a deep copy of the model, so that comes out in fp32. torch's and diffusers' need more: their
averages may have been made from 16-bit tensors, and torch's must have the dtype of what it is averaging.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from precisionwrap.errors import PolicyError
from precisionwrap.internals import patching, torch_private
from precisionwrap.policy import is_pure_16_bit
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import full_precision


def follow(runtime: Runtime) -> None:
    """Prepare for averages of a model that has just been wrapped."""
    _mend_torch()
    mend_diffusers()
    if runtime.backend.is_sharded or is_pure_16_bit(runtime.policy):
        return
    runtime.backend.caster.before_deepcopy = _copy_in_fp32  # for the modules whose dicts are the caster's
    for shard in runtime.gradients.trainable:
        for module, _ in shard.plan.slots.values() if _is_narrow(shard.param) else ():
            if type(parameters := torch_private.parameters_of(module)) is dict:
                torch_private.set_parameters_of(module, _CopiedInFp32(parameters))


def mend_diffusers() -> None:
    """It may be imported at any time, so each step asks."""
    if (library := sys.modules.get("diffusers.training_utils")) is not None:
        _mend_class(library.EMAModel)


def widen(averages: Iterable[Tensor]) -> None:
    for average in averages:
        if _is_narrow(average):
            average.data = average.data.float()


def _copy_in_fp32(params: Iterable[Any], memo: dict[int, Any]) -> None:
    """Have the `deepcopy` that owns `memo` take fp32 copies of those that are trainable and in 16 bits."""
    for param in params:
        shard = None if param is None else _shard_of(param)
        if shard is not None and shard.plan.trainable and _is_narrow(param) and id(param) not in memo:
            memo[id(param)] = nn.Parameter(_in_fp32(param).clone(), param.requires_grad)


class _CopiedInFp32(dict[str, Any]):
    """Stands in for a module's dict of parameters."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        _copy_in_fp32(self.values(), memo)
        return copy.deepcopy(dict(self), memo)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (list(self.items()),)


@functools.cache
def _mend_torch() -> None:
    patching.intercept(inspect.unwrap(AveragedModel.update_parameters), _update_torchs)


@functools.cache
def _mend_class(ema_model: Any) -> None:
    patching.intercept(inspect.unwrap(ema_model.step), _update_diffusers)


def _update_torchs(original: Callable[..., None], average: AveragedModel, model: nn.Module) -> None:
    weights = list(model.parameters())
    if _needs_fp32(weights, list(average.parameters())):
        widen(average.parameters())
        model = SimpleNamespace(parameters=lambda: map(_in_fp32, weights), buffers=model.buffers)  # type: ignore[assignment]
    original(average, model)


def _update_diffusers(original: Callable[..., None], average: Any, parameters: Any) -> None:
    weights = list(parameters.parameters() if isinstance(parameters, nn.Module) else parameters)
    if _needs_fp32(weights, average.shadow_params):
        pairs = zip(average.shadow_params, weights, strict=False)
        average.shadow_params[:] = [shadow.float() if w.requires_grad else shadow for shadow, w in pairs]
    original(average, weights)


def _needs_fp32(weights: Sequence[Tensor], averages: Sequence[Tensor]) -> bool:
    """Whether a policy stores any of these weights in 16 bits. Raises if the averages do not match its shards."""
    needs = False
    for weight, average in zip(weights, averages, strict=False):
        if (runtime := registry.runtime_for(weight)) is None or not weight.requires_grad:
            continue
        if runtime.backend.is_sharded and _layout(weight) != _layout(average):
            raise PolicyError(
                f"This moving average holds whole weights, but on {runtime.backend.config.name} the model's "
                'parameters are shards. Use precisionwrap.Ema, which is sharded as they are, or backend="ddp".'
            )
        needs |= _is_narrow(weight) and not is_pure_16_bit(runtime.policy)
    return needs


def _layout(tensor: Tensor) -> tuple[torch.Size, bool]:
    return tensor.shape, hasattr(tensor, "device_mesh")


def _shard_of(param: Tensor) -> Shard | None:
    runtime = registry.runtime_for(param)
    return None if runtime is None else runtime.shard_of.get(id(param))


def _in_fp32(param: Tensor) -> Tensor:
    """With `master24`'s hidden bits. What is not in 16 bits is left as it is."""
    shard = _shard_of(param)
    if shard is not None and shard.hidden is not None:
        return full_precision(shard.local, shard.hidden).view(param.shape)
    return param.detach().float() if _is_narrow(param) else param.detach()


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)
