"""Weights that are used outside the policy: by a submodule called directly, or by a method not in `methods`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from precisionwrap.backends.base import Backend
from precisionwrap.errors import PolicyError, warn
from precisionwrap.internals import torch_private
from precisionwrap.internals.owners import Owners
from precisionwrap.plan.plan import Plan
from precisionwrap.runtime.host import Host
from precisionwrap.shards.shard import Shard

_WAY_OUT = "Call it from the model's forward, or from a method named in wrap_model(..., methods=[...])."


@dataclass(eq=False)
class Guard:
    """What the hook before a module needs, worked out once."""

    backend: Backend
    scope: object  # while this is the backend's, the module is called where it should be
    check: Callable[[], None]  # for a call anywhere else
    input_dtype: torch.dtype | None  # an input of this dtype needs no cast


guards: Owners[Guard] = Owners()


class OutsideUse:
    """Whole weights give a right gradient, though not in the policy's dtypes, so they get one warning.
    Shards would give a wrong result or an error that names nothing, so they are refused."""

    def __init__(self, runtime: Host, plan: Plan) -> None:
        self._runtime, self._backend = runtime, runtime.backend
        self._warned = False
        held: dict[nn.Module, dict[str, Shard]] = {}
        for shard in runtime.backend.shards:
            for module, attribute in shard.plan.slots.values():
                held.setdefault(module, {})[attribute] = shard
        self._guards = []
        for module, shards in held.items():
            scopes = {runtime.backend.scope_of(shard) for shard in shards.values()}
            scope = scopes.pop() if len(scopes) == 1 else object()  # with several, it is always checked
            first = shards.get(plan.casts_inputs.get(module, ""))
            check = partial(self._check, list(shards.values()))
            guard = Guard(runtime.backend, scope, check, first.plan.compute if first else None)
            self._guards.append(guard)
            guards.add(module, guard)

    def forget_input_dtypes(self) -> None:
        """The model has cast some of its weights' copies in forward, so a leaf must look at its weight."""
        for guard in self._guards:
            guard.input_dtype = None

    def _check(self, shards: list[Shard]) -> None:
        running = self._runtime.running
        if self._backend.is_sharded:
            for shard in shards:
                if not self._backend.can_use(shard):
                    self._refuse(shard, running)
        if torch_private.in_backward():
            self._backend.changes.check_recomputation(shards)
            self._runtime.packed.before_recomputation(shard.plan for shard in shards)
            return
        if running or self._warned or not torch.is_grad_enabled():
            return
        for shard in shards:
            if shard.param.requires_grad:
                self.warn_of(f"The module that holds {shard.name} was called")

    def explain(self, error: RuntimeError) -> None:
        """Add the cause and the ways out to what torch raises when forward computes with a weight's shard."""
        signs = (
            "mixed torch.Tensor and DTensor",
            "size mismatch, got input",
            "must be a matrix",
            "must be 2-D",
        )
        if (
            self._backend.is_sharded
            and type(error) is RuntimeError
            and any(sign in str(error) for sign in signs)
        ):
            error.args = (
                f"{error}\nprecisionwrap: this may be a weight that was read outside its own unit, where "
                f"{self._backend.config.name} holds only a shard. Call its module instead. If it is the embedding or "
                "the head, backend.unused_params keeps those gathered. Or use ddp.",
            )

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
