"""Compute copies of the weights that no FSDP unit gathers, made when a module reads them.

Block hooks would miss recomputation, and casts made at the start of forward would run last in backward,
which ends DDP's overlap. A cast on attribute access has neither fault.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precisionwrap.backends.edits import CastCopy, Edits
from precisionwrap.internals import torch_private
from precisionwrap.shards.shard import Shard


class Caster:
    """One differentiable copy of each weight a forward, so that its gradients add up in the compute dtype."""

    def __init__(self, edits: Edits, to_plain: Callable[[Tensor], Tensor] | None = None) -> None:
        self._edits, self._to_plain = edits, to_plain
        self._shards: dict[int, Shard] = {}  # this and the next are keyed by the parameter's id
        self._copies: dict[int, Tensor] = {}
        self.in_forward = False
        self._forward_has_grad = False

    def manage(self, shard: Shard) -> None:
        """Have the modules that hold this weight hand out copies of it."""
        if shard.plan.quantised or (shard.plan.storage == shard.plan.compute and self._to_plain is None):
            return
        for module, attribute in shard.plan.slots.values():
            parameters = torch_private.parameters_of(module)
            if not isinstance(parameters, _CastingDict):
                parameters = _CastingDict(parameters)
                parameters.caster, parameters.dtypes = self, {}
                torch_private.set_parameters_of(module, parameters)
            parameters.dtypes[attribute] = shard.plan.compute
        self._shards[id(shard.param)] = shard
        if shard.plan.trainable:
            copies = self._copies
            shard.param.register_post_accumulate_grad_hook(lambda param: _forget(copies, param))

    @contextmanager
    def forward(self) -> Iterator[None]:
        self._copies.clear()
        self.in_forward, self._forward_has_grad = True, torch.is_grad_enabled()
        try:
            yield
            self._look_for_edits()
        finally:
            # From here autograd alone holds the copies, and frees each as backward passes it.
            self.in_forward = False
            self._copies.clear()

    def drop_copy(self, param: Tensor) -> None:
        """The weight has been given new values."""
        _forget(self._copies, param)

    def view(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        """What a module gets when it reads `param`."""
        if torch.compiler.is_compiling():
            return self._cast(param, dtype)
        if id(param) in self._copies and (self.in_forward or torch_private.in_backward()):
            return self._copies[id(param)]
        if self.in_forward:
            return self._copy_for_forward(param, dtype)
        if torch_private.in_backward():
            return self._copy_for_recomputation(param, dtype)
        return param

    def _copy_for_forward(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        # The first reader may be under no_grad, as in reentrant checkpointing, while a later one needs gradients.
        with torch.set_grad_enabled(self._forward_has_grad or torch.is_grad_enabled()):
            copy = self._copies[id(param)] = self._lend(param, dtype)
        return copy

    def _copy_for_recomputation(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        with torch.enable_grad():
            copy = self._lend(param, dtype)
        # The copy is dropped when the weight gets its gradient. A frozen weight gets none, so its copy is not held.
        if param.requires_grad:
            self._copies[id(param)] = copy
        return copy

    def _lend(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        copy, shard = self._cast(param, dtype), self._shards.get(id(param))
        if shard is not None and type(copy) is Tensor and copy is not shard.unwrap(param):
            self._edits.lend(copy, shard)
        return copy

    def _cast(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        return (param if self._to_plain is None else self._to_plain(param)).to(dtype)

    @torch_private.never_compiled
    def _look_for_edits(self) -> None:
        for copy in self._copies.values():
            if isinstance(copy, CastCopy):
                self._edits.inspect_cast(copy)


def _forget(copies: dict[int, Tensor], param: Tensor) -> None:
    copies.pop(id(param), None)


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

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copied or pickled module is outside the policy, so it gets a plain dict."""
        return dict, (list(super().items()),)
