"""The life of a wrapped model: what happens around each call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from precisionwrap.backends import Backend, refuse_outer_ddp
from precisionwrap.base import modules, torch_private
from precisionwrap.base.nested import Arguments, map_arguments, tensors_in
from precisionwrap.errors import PolicyError, some
from precisionwrap.plan.plan import Plan
from precisionwrap.policy import Policy
from precisionwrap.runtime import registry
from precisionwrap.runtime.casting import cast_floats, explain_mismatch, rewrap_kept
from precisionwrap.runtime.gradients import Gradients
from precisionwrap.runtime.outside import OutsideUse
from precisionwrap.runtime.scale import LossScaler
from precisionwrap.shards.shard import Shard

ATTRIBUTE = "_precisionwrap"  # where the wrapped model and the user's own both hold their runtime


class Runtime:
    def __init__(self, model: nn.Module, policy: Policy, plan: Plan, backend: Backend) -> None:
        self.model, self.policy, self.plan, self.backend = model, policy, plan, backend
        self.world = backend.world
        self.scaler = LossScaler(policy.loss_scale)
        self.gradients = Gradients(backend, policy, plan)
        self.outside = OutsideUse(backend)
        self.running = False  # whether a call is under way, so that one inside it is already under the policy
        self.called_from_inside: dict[
            str, bool
        ] = {}  # for each of `methods`, where its latest call came from
        self.reloads = 0  # how often weights have been loaded since wrapping
        self.applied_average: dict[Shard, Tensor] | None = None  # inside `Ema.applied()`, and unrounded
        self.optimizers: WeakKeyDictionary[torch.optim.Optimizer, None] = (
            WeakKeyDictionary()
        )  # for `describe`
        self._has_trained = False  # whether any call has run with gradients on
        self._with_statistics = _modules_with_statistics(model) if policy.reproducible else {}
        backend.on_backward = self._on_backward
        for shard in backend.shards:
            registry.register(shard.param, self)
        for module in self.outside.weights:
            registry.register(module, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the user's model holds `None` in this place, and so is outside the policy."""
        return type(None), ()

    def shards(self) -> list[Shard]:
        return self.backend.shards

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model, or one of its methods, under the policy."""
        args, kwargs = self._prepare(args, kwargs)
        self.running = True
        try:
            with self._autocast():
                output = self.backend.forward(lambda: function(*args, **kwargs))
        except RuntimeError as error:
            explain_mismatch(error, self.model, self.policy)
            raise
        finally:
            self.running = False
        return self.cast_output(output)

    def cast_output(self, output: Any) -> Any:
        dtype = self.policy.output_dtype
        return output if dtype is None else cast_floats(output, dtype)

    def release(self) -> None:
        """Make the shards safe to change."""
        self.gradients.notice_failure()
        self.backend.check_storage()
        self.backend.release()

    def refuse_while_applied(self, call: str) -> None:
        """For a `call` that changes or saves the trained weights, which `Ema.applied()` has put aside."""
        if self.applied_average is not None:
            raise PolicyError(
                f"{call} was called inside `with ema.applied()`, where the model holds the average in place of "
                "its weights. Call it outside the block."
            )

    def finalize(self) -> None:
        """Make the gradients ready to use, and the shards safe to change. Collective after a local backward."""
        self.gradients.finalize()
        self.release()

    @torch_private.never_compiled
    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.gradients.before_forward()
        # If the model itself is kept, its forward is now an entry, which must stay outermost.
        rewrap_kept(module for module in self.plan.kept if module is not self.model)
        if not torch_private.in_backward():
            self.backend.check_storage()
        if torch.is_grad_enabled():
            self._has_trained = True
            self._check_frozen()
            self._refuse_running_statistics()
            refuse_outer_ddp(shard.param for shard in self.gradients.trainable)
        # A caller who has moved some inputs has left the others where the model wants them, such as lengths.
        device = self.world.device
        if any(tensor.device == device for tensor in tensors_in((args, kwargs))):
            return args, kwargs
        return map_arguments(lambda tensor: _moved(tensor, device), args, kwargs)

    def _autocast(self) -> AbstractContextManager[object]:
        if self.policy.autocast is None:
            return nullcontext()
        # Without its cache, autocast treats FSDP1's views as it does other backends' parameters.
        return torch.autocast(self.world.device.type, self.policy.autocast, cache_enabled=False)

    def _on_backward(self) -> None:
        if self.gradients.begin_backward() and not self._has_trained:
            self.outside.warn_of("This gradient comes from code that ran")

    def _check_frozen(self) -> None:
        shards = self.backend.shards
        changed = [shard.name for shard in shards if shard.param.requires_grad != shard.plan.trainable]
        if changed and any(shard.param.requires_grad for shard in shards):
            raise PolicyError(
                f"requires_grad has changed since wrap_model, on {some(changed)}. Storage and reduction "
                "depend on it, so freeze and unfreeze before wrapping, or freeze the whole model."
            )

    def _refuse_running_statistics(self) -> None:
        for name, module in self._with_statistics.items():
            if module.training:
                raise PolicyError(
                    f"{name or 'The model'} keeps running statistics, or shares them between ranks, which "
                    "reproducible cannot make independent of the number of ranks. Put it in eval mode, or use a "
                    "norm without them, such as GroupNorm."
                )


def _modules_with_statistics(model: nn.Module) -> dict[str, nn.Module]:
    return {
        modules.clean(name): module
        for name, module in model.named_modules()
        if getattr(module, "track_running_stats", False) or isinstance(module, nn.SyncBatchNorm)
    }


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type != "cpu")


def runtime_of(model: nn.Module) -> Runtime:
    """Takes the result of `wrap_model`, or the object that was passed to it."""
    for candidate in (model, torch_private.uncompiled(model)):
        if isinstance(runtime := getattr(candidate, "__dict__", {}).get(ATTRIBUTE), Runtime):
            return runtime
    raise PolicyError(
        f"Expected the result of wrap_model, but got a {type(model).__name__}. "
        "Write `model = wrap_model(model, policy)`, and pass that. Under wrap_trainer, the model is wrapped "
        "when it is first trained or evaluated."
    )


def is_wrapped(model: nn.Module) -> bool:
    return isinstance(vars(model).get(ATTRIBUTE), Runtime)
