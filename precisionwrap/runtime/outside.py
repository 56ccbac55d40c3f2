"""Weights that are used outside the policy: by a submodule called directly, or by a method not in `methods`."""

from typing import Any

import torch
from torch import nn

from precisionwrap.errors import PolicyError, warn
from precisionwrap.internals import torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.runtime.host import Host
from precisionwrap.shards.shard import Shard

_WAY_OUT = "Call it from the model's forward, or from a method named in wrap_model(..., methods=[...])."


class OutsideUse:
    """Whole weights give a right gradient, though not in the policy's dtypes, so they get one warning.
    Shards would give a wrong result or an error that names nothing, so they are refused."""

    def __init__(self, runtime: Host) -> None:
        self._runtime, self._backend = runtime, runtime.backend
        self._warned = False
        self.weights: dict[nn.Module, list[Shard]] = {}
        for shard in runtime.backend.shards:
            for module, _ in shard.plan.slots.values():
                self.weights.setdefault(module, []).append(shard)
        for module in self.weights:
            _guards.add(module, self)
            module.register_forward_pre_hook(_before_module)

    def check(self, module: nn.Module) -> None:
        running = self._runtime.running
        if self._backend.is_sharded:
            for shard in self.weights[module]:
                if not self._backend.can_use(shard):
                    self._refuse(shard, running)
        if torch_private.in_backward():
            self._backend.changes.check_recomputation(self.weights[module])
            return
        if running or self._warned or not torch.is_grad_enabled():
            return
        for shard in self.weights[module]:
            if shard.param.requires_grad:
                self.warn_of(f"The module that holds {shard.name} was called")

    def warn_of(self, what: str) -> None:
        self.warn_once(
            f"{what} outside the policy, so it computes with the weights as they are stored. {_WAY_OUT}"
        )

    def warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _refuse(self, shard: Shard, running: bool) -> None:
        backend = self._backend.config.name
        if running:
            raise PolicyError(
                f"The module that holds {shard.name} was called from outside its block, but {backend} gathers "
                "a block's weights only while that block runs. Move the module out of the block, or use ddp."
            )
        raise PolicyError(
            f"The module that holds {shard.name} was called outside the policy, where {backend} has not "
            f"gathered its weights. {_WAY_OUT}"
        )


_guards: Owners[OutsideUse] = Owners()


def _before_module(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling() and (guard := _guards.get(module)) is not None:
        guard.check(module)
