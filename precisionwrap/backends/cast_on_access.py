"""Compute copies of the weights that no FSDP unit gathers, made when a module reads them.

Block hooks would miss recomputation, and casts made at the start of forward would run last in backward,
which ends DDP's overlap. A cast on attribute access has neither fault.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precisionwrap.base import torch_private
from precisionwrap.shards.shard import Shard


class Caster:
    """One differentiable copy of each weight a forward, so that its gradients add up in the compute dtype."""

    def __init__(self, to_plain: Callable[[Tensor], Tensor] | None = None) -> None:
        self._to_plain = to_plain
        self._copies: dict[int, Tensor] = {}
        self._in_forward = False
        self._differentiable = False

    def manage(self, shard: Shard) -> None:
        if shard.plan.quantised or (shard.plan.storage == shard.plan.compute and self._to_plain is None):
            return
        for module, attribute in shard.plan.slots.values():
            parameters = torch_private.parameters_of(module)
            if not isinstance(parameters, _CastingDict):
                parameters = _CastingDict(parameters)
                parameters.caster, parameters.dtypes = self, {}
                torch_private.set_parameters_of(module, parameters)
            parameters.dtypes[attribute] = shard.plan.compute
        if shard.plan.trainable:
            shard.param.register_post_accumulate_grad_hook(self._forget)

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._copies.clear()
        self._in_forward, self._differentiable = True, torch.is_grad_enabled()
        try:
            yield
        finally:
            # From here autograd alone holds the copies, and frees each as backward passes it.
            self._in_forward = False
            self._copies.clear()

    def view(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():
            return self._cast(param, dtype)
        if not self._in_forward and torch_private.backward_id() == -1:
            return param
        copy = self._copies.get(id(param))
        if copy is None:
            # The first reader may be under no_grad, as in reentrant checkpointing, and the next one not.
            with torch.set_grad_enabled(
                self._differentiable or not self._in_forward or torch.is_grad_enabled()
            ):
                copy = self._cast(param, dtype)
            if self._in_forward or param.requires_grad:  # in backward, only a gradient's arrival evicts it
                self._copies[id(param)] = copy
        return copy

    def _cast(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        return (param if self._to_plain is None else self._to_plain(param)).to(dtype)

    def _forget(self, param: Tensor) -> None:
        self._copies.pop(id(param), None)


class _CastingDict(dict[str, Any]):
    """Stands in for a module's dict of parameters. `get` and `values` still give the stored ones."""

    caster: Caster
    dtypes: dict[str, torch.dtype]

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        return self.caster.view(param, self.dtypes[name]) if name in self.dtypes else param

    def items(self) -> Any:
        # Lazy, because models read their dtype from `next(self.parameters())`.
        return ((name, self[name]) for name in list(self))
