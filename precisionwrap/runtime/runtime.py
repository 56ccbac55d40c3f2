"""The life of a wrapped model: what happens around each forward and backward."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.backends import Backend
from precisionwrap.base import torch_private
from precisionwrap.base.nested import tensors_in
from precisionwrap.errors import PolicyError, some
from precisionwrap.plan.plan import Plan
from precisionwrap.runtime import registry
from precisionwrap.runtime.accumulate import Accumulator
from precisionwrap.runtime.casting import cast_floats, explain_mismatch, rewrap_kept
from precisionwrap.runtime.scale import LossScaler, running_scale
from precisionwrap.shards.shard import Shard


class Runtime:
    def __init__(self, model: nn.Module, plan: Plan, backend: Backend) -> None:
        self.model, self.plan, self.backend = model, plan, backend
        self.policy, self.world = backend.policy, backend.world
        self.scaler = LossScaler(self.policy.loss_scale)
        self.accumulator = Accumulator(backend.shards, self.policy)
        self.wants_sync = True  # false under no_sync
        self.plain_backward = False  # whether the gradients hold a backward that no optimizer of ours ran
        self._trainable = [shard for shard in backend.shards if shard.plan.trainable]
        self._syncs = True  # whether the latest forward's backward reduces
        self._unreduced = False
        self._backward_id = -1
        for shard in backend.shards:
            registry.register(shard.param, self)

    def shards(self) -> list[Shard]:
        return self.backend.shards

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model, or its `generate`, under the policy."""
        policy, training = self.policy, torch.is_grad_enabled()
        rewrap_kept(self.plan.kept)
        if training:
            self._check_frozen()
            self._syncs = self.wants_sync or self.accumulator.needs_every_sync
        # Without its cache, autocast treats FSDP1's views as it does other backends' parameters.
        autocast = policy.autocast and torch.autocast(
            self.world.device.type, policy.autocast, cache_enabled=False
        )
        try:
            with autocast or nullcontext():
                output = self.backend.forward(lambda: function(*args, **kwargs), self._syncs)
        except RuntimeError as error:
            explain_mismatch(error, self.model)
            raise
        if policy.output_dtype is not None:
            output = cast_floats(output, policy.output_dtype)
        if training and self._trainable:
            self._watch(output)
        return output

    def settle(self) -> None:
        """Make the gradients final and the shards safe to change. Collective if the last backward was local."""
        if self._unreduced:
            self._unreduced = False
            self.backend.reduce()
        self.backend.release()

    def expect_gradients(self, scale: float) -> None:
        """Make the gradients that are already there ready for a backward under `scale` to add to."""
        for shard in self._trainable:
            shard.rescale(scale)
            shard.clipped = None

    def _watch(self, output: Any) -> None:
        tensors = tensors_in(output)
        if not tensors and output is not None:
            raise PolicyError(
                f"The model returned a {type(output).__name__}, in which no tensor can be found, so its "
                "backward cannot be followed. Return tensors, alone or in tuples, lists, dicts or dataclasses."
            )
        for tensor in tensors:
            if tensor.grad_fn is not None:
                tensor.register_hook(self._begin_backward)

    @torch.no_grad()
    def _begin_backward(self, _: Tensor) -> None:
        if self._backward_id == torch_private.backward_id():
            return
        self._backward_id = torch_private.backward_id()
        params = [shard.param for shard in self._trainable]
        if not params[0].requires_grad or not torch_private.backward_reaches(params):
            return
        first = all(param.grad is None for param in params)
        scale = running_scale()
        self.plain_backward = scale is None or (self.plain_backward and not first)
        self.expect_gradients(scale or 1.0)
        self.backend.begin_backward(self._syncs)
        self.accumulator.before_backward(first)
        torch_private.after_backward(self._end_backward)

    @torch.no_grad()
    def _end_backward(self) -> None:
        # FSDP cannot tell an unused parameter from one with a zero gradient, so no backend does.
        for shard in self._trainable:
            if shard.param.grad is None and shard.param.numel():
                shard.param.grad = torch.zeros_like(shard.param)
        self._unreduced = not self._syncs
        if self._syncs:
            self.backend.reduce()
        self.accumulator.after_backward()

    def _check_frozen(self) -> None:
        shards = self.backend.shards
        changed = [shard.name for shard in shards if shard.param.requires_grad != shard.plan.trainable]
        if changed and any(shard.param.requires_grad for shard in shards):
            raise PolicyError(
                f"requires_grad has changed since wrap_model, on {some(changed)}. Storage and reduction "
                "depend on it, so freeze and unfreeze before wrapping, or freeze the whole model."
            )


def runtime_of(model: nn.Module) -> Runtime:
    runtime = getattr(torch_private.uncompiled(model), "__dict__", {}).get("_runtime")
    if not isinstance(runtime, Runtime):
        raise PolicyError(
            f"Expected the result of wrap_model, but got a {type(model).__name__}. "
            "Write `model = wrap_model(model, policy)`, and pass that."
        )
    return runtime
