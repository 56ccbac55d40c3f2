"""`state_dict()` and `load_state_dict()` of a wrapped model, and of the object that was wrapped.

Both are the model's own methods, so its overrides, hooks and extra state work as ever. Hooks of ours on each
module stand where a weight is read or written, and trade this rank's shard for the whole tensor.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends.base import is_distributed
from precisionwrap.backends.sharded import SHARDED_WAY_OUT
from precisionwrap.errors import PolicyError, StateDictError, some
from precisionwrap.internals import modules, torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.runtime.host import Host
from precisionwrap.shards import values
from precisionwrap.shards.shard import Shard

State = dict[str, Any]


class StateDicts:
    """`save` and `load` go around the model's own methods, and its modules' hooks call back in here."""

    def __init__(self, runtime: Host) -> None:
        self._runtime = runtime
        self._slots: dict[nn.Module, dict[str, Shard]] = {}
        for shard in runtime.backend.shards:
            for module, attribute in () if shard.plan.came_quantised else shard.plan.slots.values():
                self._slots.setdefault(module, {})[attribute] = shard
        self._gathered: dict[Shard, Tensor] | None = None  # during the whole model's `state_dict()`
        self._rank_0_only = False
        self._dequantises = True
        # During the whole model's load: the values for each weight or buffer, which wait until all are checked.
        self._waiting: dict[Shard | Tensor, Tensor] | None = None

        # The hooks are plain functions, so in a copy or a pickle of the model they find no owner, and do nothing.
        for module in runtime.model.modules():
            if _wrapper_name(module):
                module.register_state_dict_post_hook(_drop_wrapper_name)
                module.register_load_state_dict_pre_hook(_add_wrapper_name)
            elif module in self._slots or torch_private.buffers_of(module):
                _owners.add(module, self)
                torch_private.add_first_state_dict_hook(module, _after_saving)
                module.register_load_state_dict_pre_hook(_before_loading)

    # Saving

    def save(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the model's `own` state_dict. Collective on a sharded backend."""
        backend = self._runtime.backend
        if self._gathered is not None:
            return own(*args, **kwargs)
        if backend.is_sharded:
            backend.meetings.meet("state_dict()", SHARDED_WAY_OUT)
            backend.order_parameters()
        self._gathered = {}
        try:
            return own(*args, **kwargs)
        finally:
            self._gathered = None

    @contextmanager
    def for_rank_0_only(self) -> Iterator[None]:
        """Inside, other ranks get NaNs that take no memory in place of gathered weights."""
        self._rank_0_only = self._runtime.backend.ranks.all.rank != 0
        try:
            yield
        finally:
            self._rank_0_only = False

    @contextmanager
    def for_adapters_only(self) -> Iterator[None]:
        """Inside, packed weights are left as placeholders, which spares memory for the whole dequantised base."""
        self._dequantises = False
        try:
            yield
        finally:
            self._dequantises = True

    def _make_whole(self, module: nn.Module, state: State, prefix: str) -> None:
        is_sharded = self._runtime.backend.is_sharded
        for attribute, shard in self._slots.get(module, {}).items():
            if prefix + attribute not in state:
                continue
            if is_sharded or (shard.plan.packed and self._dequantises):
                state[prefix + attribute] = self._whole(shard)
            elif self._runtime.running:  # the module has handed out its cast copy
                state[prefix + attribute] = shard.param.detach()

    def _whole(self, shard: Shard) -> Tensor:
        if self._gathered is not None and shard in self._gathered:  # a tied weight
            return self._gathered[shard]
        runtime, plan = self._runtime, shard.plan
        if plan.whole and not plan.packed:
            whole = shard.local.view(shard.shape).to("cpu", copy=True)
        elif self._gathered is None and runtime.backend.is_sharded:
            raise PolicyError(
                "This rank holds only shards of this part of the model. Call state_dict() of the whole model on "
                "every rank, or save the whole model and load it again."
            )
        else:
            if plan.packed:
                whole = runtime.packed.read(plan).view(shard.shape)
            else:
                whole = shard.gather(shard.local, runtime.backend.ranks.all)
            stand_in = torch.full((), torch.nan, dtype=whole.dtype, device="cpu").expand(shard.shape)
            whole = stand_in if self._rank_0_only else whole.cpu()
        if self._gathered is not None:
            self._gathered[shard] = whole
        return whole

    # Loading

    def load(
        self,
        own: Callable[..., Any],
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        **options: Any,
    ) -> Any:
        """Call the model's `own` load_state_dict. An error leaves the weights and buffers as they were."""
        if assign:
            raise PolicyError("assign=True would replace the wrapped parameters. Leave it out.")
        if self._waiting is not None or self._runtime.running:
            return own(state_dict, strict=strict, **options)
        self._runtime.begin_load("load_state_dict()")
        waiting = self._waiting = {}
        try:
            result = own(state_dict, strict=False, **options)
        finally:
            self._waiting = None
        if isinstance(result, torch_private.IncompatibleKeys):
            result = torch_private.IncompatibleKeys(*(list(map(modules.clean, names)) for names in result))
            if strict:  # Otherwise the names are torch's, and safetensors' load_model counts on those.
                result = self._without_ties(result, waiting)
            if strict and any(result):
                raise StateDictError(
                    f"The state dict lacks [{some(result.missing_keys)}] and has the unknown "
                    f"[{some(result.unexpected_keys)}]. Pass strict=False to load the rest."
                )
        self._write_all(waiting)
        return result

    def _without_ties(self, result: Any, found: Mapping[Any, Tensor]) -> Any:
        """One name of a tied weight is enough, as in the files of transformers."""
        known = {
            name for shard in self._runtime.backend.shards if shard in found for name in shard.plan.slots
        }
        missing, unexpected = result
        return torch_private.IncompatibleKeys([name for name in missing if name not in known], unexpected)

    def _take(self, module: nn.Module, state: State, prefix: str) -> None:
        """Take the module's own values out of `state`, and leave what torch can copy with no effect."""
        shards = self._slots.get(module, {})
        if self._waiting is None and any(prefix + attribute in state for attribute in shards):
            self._runtime.begin_load("load_state_dict()")  # of a submodule, or of a module around the model
        for attribute, shard in shards.items():
            if isinstance(tensor := state.get(prefix + attribute), Tensor):
                self._runtime.backend.require_own_part(tensor, shard)
                self._take_tensor(shard, shard.name, tensor)
                state[prefix + attribute] = torch_private.parameters_of(module)[attribute]
        for attribute, buffer in torch_private.buffers_of(module).items():
            tensor = state.get(prefix + attribute)
            is_saved = buffer is not None and torch_private.is_persistent(module, attribute)
            if self._waiting is not None and is_saved and isinstance(tensor, Tensor):
                self._take_tensor(buffer, modules.clean(prefix + attribute), tensor)
                state[prefix + attribute] = buffer

    def _take_tensor(self, target: Shard | Tensor, name: str, tensor: Tensor) -> None:
        if tensor.shape != target.shape and (len(target.shape), tensor.shape) != (0, (1,)):
            raise StateDictError(
                f"size mismatch: {name} has shape {list(target.shape)}, but {list(tensor.shape)} was given."
            )
        if self._waiting is None:
            self._write_all({target: tensor})
        else:
            self._waiting[target] = tensor

    def _write_all(self, given: Mapping[Shard | Tensor, Tensor]) -> None:
        """Packed weights are only compared, and before anything is written."""
        packed = {target: target.plan for target in given if isinstance(target, Shard) and target.plan.packed}
        self._runtime.packed.require_same({plan: given[shard] for shard, plan in packed.items()})
        for target, tensor in given.items():
            if not isinstance(target, Shard) or target not in packed:
                self._write(target, tensor)

    @torch.no_grad()
    def _write(self, target: Shard | Tensor, tensor: Tensor) -> None:
        runtime = self._runtime
        if isinstance(target, Tensor):
            target.copy_(tensor.reshape(target.shape))
            return
        if not is_distributed(tensor):
            values.store_whole(target, tensor.detach(), runtime.draw)
        elif not values.keeps_hidden_bits(target, target.flat(tensor)):
            values.store_part(target, target.flat(tensor), runtime.draw)
        runtime.backend.caster.drop_copy(target.param)
        if target.plan.trainable:
            runtime.backend.note_change([target])


_owners: Owners[StateDicts] = Owners()


def _after_saving(module: nn.Module, state: State, prefix: str, _: Any) -> None:
    if (owner := _owners.get(module)) is not None:
        owner._make_whole(module, state, prefix)


def _before_loading(module: nn.Module, state: State, prefix: str, *_: Any) -> None:
    if (owner := _owners.get(module)) is not None:
        owner._take(module, state, prefix)


def _wrapper_name(module: nn.Module) -> str | None:
    """What this module puts into the names of all that it holds, if it is a wrapper."""
    return next(
        (f"{name}." for name in torch_private.children_of(module) if name in torch_private.WRAPPER_NAMES),
        None,
    )


def _drop_wrapper_name(module: nn.Module, state: State, prefix: str, _: Any) -> None:
    inner = f"{prefix}{_wrapper_name(module)}"
    for key in [key for key in state if key.startswith(inner)]:
        state[prefix + key.removeprefix(inner)] = state.pop(key)


def _add_wrapper_name(module: nn.Module, state: State, prefix: str, *_: Any) -> None:
    inner = f"{prefix}{_wrapper_name(module)}"
    for key in [key for key in state if key.startswith(prefix) and not key.startswith(inner)]:
        state[inner + key.removeprefix(prefix)] = state.pop(key)
