"""FSDP1: each unit is one flat tensor, and a parameter is the 1-D piece of it that this rank holds."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp._runtime_utils import _reshard
from torch.overrides import TorchFunctionMode

from precisionwrap.backends.sharded import ShardedBackend
from precisionwrap.base import torch_private
from precisionwrap.errors import PolicyError
from precisionwrap.plan.plan import Plan, Unit, narrow_to_one_dtype
from precisionwrap.shards.shard import Shard

_STRATEGIES = {
    ("zero3", 1): ShardingStrategy.FULL_SHARD,
    ("zero2", 1): ShardingStrategy.SHARD_GRAD_OP,
    ("zero3", 2): ShardingStrategy.HYBRID_SHARD,
    ("zero2", 2): ShardingStrategy._HYBRID_SHARD_ZERO2,
}


class Fsdp1(ShardedBackend):
    keeps_shapes = False

    @classmethod
    def adjust(cls, plan: Plan) -> None:
        for unit in plan.units:
            narrow_to_one_dtype(unit)

    def place(self, unit: Unit) -> list[Shard]:
        starts = {}
        if unit.sharded or not unit.name:
            wrapped: Any = self._wrap(unit.module if unit.name else self.root, unit)
            self._install(wrapped, unit)
            if unit.sharded:
                flat = wrapped._handle.flat_param
                pieces = zip(flat._params, flat._shard_param_infos, strict=True)
                starts = {param: piece.intra_param_start_idx or 0 for param, piece in pieces}
        shards = []
        for tensor in unit.params:
            param: Any = tensor.get()
            shards.append(
                self._whole(tensor)
                if tensor.whole
                else Shard(tensor, param, starts[param], self.first_replica)
            )
        return shards

    def _install(self, wrapped: nn.Module, unit: Unit) -> None:
        if not unit.name:
            self.root = wrapped
            return
        self.units[wrapped] = unit.name
        for children in map(torch_private.children_of, list(self.root.modules())):
            children.update({name: wrapped for name, child in children.items() if child is unit.module})

    def finish(self, shards: list[Shard]) -> None:
        super().finish(shards)
        units: list[Any] = [*self.units, self.root]
        self._flat_units = [unit for unit in units if unit._handle is not None]
        self._awaits_backward = False
        self._hooks: dict[Any, list[tuple[Any, Any]]] = {}  # a flat tensor's (node, handle) from each forward

    def forward(self, call: Callable[[], Any], sync: bool) -> Any:
        self._awaits_backward |= torch.is_grad_enabled()
        output = super().forward(call, sync)
        self._set_hooks_aside()
        return output

    @torch.compiler.disable
    def _set_hooks_aside(self) -> None:
        """FSDP1 hooks its reduction to the first forward's graph only. Under mixed precision, a backward that
        leaves that forward out is then silently not reduced. So let each forward add a hook, and choose later."""
        for flat in (unit._handle.flat_param for unit in self._flat_units):
            if flat.requires_grad and (hook := vars(flat).pop("_post_backward_hook_state", None)):
                self._hooks.setdefault(flat, []).append(hook)

    def begin_backward(self, sync: bool) -> None:
        if not self._awaits_backward:
            raise PolicyError(
                "fsdp1 reduces one backward after each forward, and this is a second one. "
                "Add the losses and call backward once, run a forward before each backward, or use fsdp2."
            )
        self._awaits_backward = False
        while self._hooks:
            flat, hooks = self._hooks.popitem()
            # The earliest forward's gradient comes last. Reentrant checkpointing hides all, and uses the latest.
            chosen = next((hook for hook in hooks if torch_private.will_execute(hook[0])), hooks[-1])
            flat._post_backward_hook_state = chosen
            for hook in hooks:
                if hook is not chosen:
                    hook[1].remove()

    def release(self) -> None:
        for unit in self._flat_units:
            handle = unit._handle
            if unit._is_root is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
                _reshard(unit, handle, free_unsharded_flat_param=True)

    def _called(self) -> Iterable[object]:
        order = self.root._exec_order_data.handles_post_forward_order  # type: ignore[union-attr]
        return (handle._handle_index for handle in order)  # type: ignore[union-attr]

    def _wrap(self, module: nn.Module, unit: Unit) -> nn.Module:
        own = {tensor.get() for tensor in unit.sharded}
        groups = self.mesh.get_all_groups()
        blank = all(tensor.from_file for tensor in unit.sharded)
        with warnings.catch_warnings(), _FlattenWithoutCopy() if blank else nullcontext():
            warnings.filterwarnings("ignore", "FSDP is switching to use `NO_SHARD`")  # one rank holds it all
            return FullyShardedDataParallel(
                module,
                process_group=groups[0] if len(groups) == 1 else (groups[1], groups[0]),
                device_id=self.world.device,
                sharding_strategy=_STRATEGIES[self.config.shard, self.mesh.ndim],
                mixed_precision=MixedPrecision(
                    unit.compute, self.policy.reduce_dtype, cast_root_forward_inputs=False
                ),
                ignored_states=[param for param in _unflattened(module) if param not in own] or None,
                use_orig_params=True,
            )


class _FlattenWithoutCopy(TorchFunctionMode):
    """FSDP1 flattens a unit by concatenation, and so holds it twice. Blank tensors can be freed first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.cat:
            return func(*args, **(kwargs or {}))
        pieces = args[0]
        for piece in pieces:
            piece.untyped_storage().resize_(0)
        return pieces[0].new_empty(sum(piece.numel() for piece in pieces))


def _unflattened(module: nn.Module) -> list[nn.Parameter]:
    return [param for param in module.parameters() if not getattr(param, "_fsdp_flattened", False)]
