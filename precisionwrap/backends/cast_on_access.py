"""Compute copies of the weights that no FSDP unit gathers, made when a module reads them.

Block hooks would miss recomputation, and casts made at the start of forward would run last in backward,
which ends DDP's overlap. A cast on attribute access has neither fault.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from precisionwrap.backends.edits import CastCopy, Edits
from precisionwrap.internals import torch_private
from precisionwrap.shards.shard import Shard

Form = tuple[torch.dtype, torch.memory_format | None]  # of a compute copy


class Caster:
    """One differentiable copy of each weight a forward, so that its gradients add up in the compute dtype."""

    def __init__(self, edits: Edits, to_plain: Callable[[Tensor], Tensor] | None = None) -> None:
        self._edits, self._to_plain = edits, to_plain
        self._shards: dict[int, Shard] = {}  # this and the next are keyed by the parameter's id
        self._copies: dict[int, Tensor] = {}
        self._dropped_at_gradient: set[int] = set()  # the parameters that have the hook for that
        self.in_forward = False
        self._forward_has_grad = False
        # It is shown a module's stored parameters, and `deepcopy`'s memo, in which it may put copies of its own.
        self.before_deepcopy: Callable[[Iterable[Any], dict[int, Any]], None] = lambda params, memo: None

    def manage(self, shard: Shard) -> None:
        """Have the modules that hold this weight hand out copies of it."""
        plan = shard.plan
        is_used_as_stored = (
            plan.storage == plan.compute and plan.memory_format is None and self._to_plain is None
        )
        if plan.quantised or (is_used_as_stored and id(shard.param) not in self._shards):
            return
        for module, attribute in shard.plan.slots.values():
            parameters = torch_private.parameters_of(module)
            if not isinstance(parameters, _CastingDict):
                parameters = _CastingDict(parameters)
                parameters.caster, parameters.forms = self, {}
                torch_private.set_parameters_of(module, parameters)
            parameters.forms[attribute] = plan.compute, plan.memory_format
        self._shards[id(shard.param)] = shard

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

    def before_backward(self) -> None:
        """A backward inside forward may be followed by a step, which would leave that forward's copies stale."""
        for key in self._copies if self.in_forward else ():
            if (shard := self._shards.get(key)) is not None and shard.param.requires_grad:
                self._drop_at_gradient(shard.param)

    def view(self, param: Tensor, form: Form) -> Tensor:
        """What a module gets when it reads `param`."""
        if is_dynamo_compiling():
            return self._cast(param, form)
        if not self.in_forward and not torch_private.in_backward():
            return param
        key = id(param)
        if (copy := self._copies.get(key)) is not None:
            return copy
        if not self.in_forward:
            return self._copy_for_recomputation(param, form)
        if self._forward_has_grad and not torch.is_grad_enabled():
            # The first reader is under no_grad, as in reentrant checkpointing, but a later one needs gradients.
            with torch.enable_grad():
                copy = self._lend(param, form)
        else:
            copy = self._lend(param, form)
        self._copies[key] = copy
        return copy

    def _copy_for_recomputation(self, param: Tensor, form: Form) -> Tensor:
        with torch.enable_grad():
            copy = self._lend(param, form)
        # A frozen weight gets no gradient to drop the copy at, so its copy is not held.
        if param.requires_grad:
            self._copies[id(param)] = copy
            self._drop_at_gradient(param)
        return copy

    def _drop_at_gradient(self, param: Tensor) -> None:
        if id(param) not in self._dropped_at_gradient:
            self._dropped_at_gradient.add(id(param))
            param.register_post_accumulate_grad_hook(partial(_forget, self._copies))

    def _cast(self, param: Tensor, form: Form) -> Tensor:
        (dtype, memory_format), plain = form, param if self._to_plain is None else self._to_plain(param)
        if memory_format is not None:
            return plain.to(dtype=dtype, memory_format=memory_format)
        return plain if plain.dtype is dtype else plain.to(dtype=dtype)  # torch parses a keyword quicker

    def _lend(self, param: Tensor, form: Form) -> Tensor:
        copy = self._cast(param, form)
        shard = self._shards.get(id(param))
        if shard is not None and type(copy) is Tensor and copy is not param:
            self._edits.lend(copy, shard)
        return copy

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
    forms: dict[str, Form]

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        return self.caster.view(param, self.forms[name]) if name in self.forms else param

    def items(self) -> Any:
        # Lazy, because models read their dtype from `next(self.parameters())`.
        return ((name, self[name]) for name in list(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        self.caster.before_deepcopy(self.values(), memo)
        return {name: deepcopy(param, memo) for name, param in super().items()}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copied or pickled module is outside the policy, so it gets a plain dict."""
        return dict, (list(super().items()),)
