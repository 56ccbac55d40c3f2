"""The life of a wrapped model: what happens around each call."""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from precisionwrap.backends.base import Backend
from precisionwrap.backends.foreign import refuse_outer_ddp
from precisionwrap.context.base import Context
from precisionwrap.context.trade import Traders
from precisionwrap.errors import PolicyError
from precisionwrap.gradients.loss_scale import LossScaler
from precisionwrap.gradients.state import Gradients
from precisionwrap.internals import torch_private
from precisionwrap.internals.nested import Arguments, map_arguments, tensors_in
from precisionwrap.numerics import noise
from precisionwrap.packed.base import PackedBase
from precisionwrap.plan.plan import Plan
from precisionwrap.policy import Policy
from precisionwrap.runtime import wide_sums
from precisionwrap.runtime.casting import cast_floats, explain_mismatch, rewrap_kept
from precisionwrap.runtime.freezing import Freezing
from precisionwrap.runtime.frozen import FrozenWeights
from precisionwrap.runtime.outside import OutsideUse
from precisionwrap.runtime.state_dicts import StateDicts
from precisionwrap.runtime.statistics import RunningStatistics
from precisionwrap.shards import values
from precisionwrap.shards.shard import Shard
from precisionwrap.shards.values import Draw

ATTRIBUTE = "_precisionwrap"  # where the wrapped model and the user's own both hold their runtime


class Runtime:
    """All that belongs to one wrapped model. `run` is the way into its forward.

    The wrapped model and the user's own object both hold it, and optimizers, checkpoints and `Ema` work on it.
    """

    def __init__(
        self, model: nn.Module, policy: Policy, plan: Plan, backend: Backend, packed: PackedBase
    ) -> None:
        self.model, self.policy, self.plan, self.backend = model, policy, plan, backend
        self.packed = packed
        self.ranks, self.device = backend.ranks, backend.device
        self.shard_of = {id(shard.param): shard for shard in backend.shards}

        # Calls
        self.running = False  # whether a call is under way, so that one inside it is already under the policy
        self.called_from_inside: dict[
            str, bool
        ] = {}  # whether each of `methods` was last called from forward
        self._has_trained = False  # whether any call has run with gradients on
        self.outside = OutsideUse(self, plan)
        self.context = Context(Traders(self.ranks.context))  # a `Split`, if ranks share each sequence
        self._wide_sums = wide_sums.Scope(policy)
        self._statistics = RunningStatistics(model, plan, self.ranks.all)

        # Gradients
        self.scaler = LossScaler(policy.loss_scale)
        self.gradients = Gradients(backend, policy, plan)
        backend.on_backward = self._on_backward

        # Weights
        self.updates = 0  # how often any optimizer has updated them. It keys the rounding noise.
        self.reloads = 0  # how often they have been loaded since their last update
        self.was_widened = False  # whether a cast to fp32 has changed how they are stored
        self._may_have_offers = False  # see `values.offer_hidden_bits`
        self._freezing = Freezing(backend)
        self._frozen = FrozenWeights(backend.shards, policy)
        self.state_dicts = StateDicts(self)

        # What others have built on the model
        self.emas: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # the model's averages, oldest first
        self.waiting_averages: list[Any] = []  # saved ones, for the `Ema`s that a resumed run is yet to make
        self.applied_average: Mapping[Shard, Tensor] | None = None  # inside `Ema.applied()`, and unrounded
        # For `describe`: the optimizers that have been seen, and whether each is inside a wrapped one.
        self.optimizers: WeakKeyDictionary[torch.optim.Optimizer, bool] = WeakKeyDictionary()
        self.traced_layout: Any = None  # an export's, kept by exporting/trace.py while it holds

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the user's model holds `None` in this place, and so is outside the policy."""
        return type(None), ()

    def shards(self) -> list[Shard]:
        return self.backend.shards

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model, or one of its methods, under the policy."""
        args, kwargs = self._prepare(args, kwargs)

        def call() -> Any:
            return function(*args, **kwargs)

        self.running = True
        try:
            with self._autocast(), self._wide_sums:
                output = self.backend.forward(partial(self.packed.forward, call) if self.packed else call)
        except RuntimeError as error:
            explain_mismatch(error, self.model, self.policy)
            self.outside.explain(error)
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

    @property
    def draw(self) -> Draw:
        """The noise of the latest load."""
        return Draw(self.policy.seed, noise.load_step(self.updates, self.reloads))

    def begin_load(self, call: str) -> None:
        """Before `call` gives some weights new values."""
        self.refuse_while_applied(call)
        if self.running and self.backend.is_sharded:
            raise PolicyError(
                f"{call} was called inside forward, which has gathered the weights. Call it outside."
            )
        self.release()
        self.reloads += 1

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

    def before_step(self) -> None:
        """What any optimizer's step begins with. Collective."""
        self._refuse_training_after_a_cast()
        self.finalize()
        if self._may_have_offers:
            self._may_have_offers = False
            for shard in self.shards():
                shard.offered = None
        self.gradients.usage.before_step()
        if not torch_private.in_backward():
            self._statistics.take_rank_0s()

    def offer_hidden_bits(self, shard: Shard, bits: Tensor, check: Tensor | None) -> None:
        self._may_have_offers = True
        values.offer_hidden_bits(shard, bits, check)

    def note_step_of(self, held: Container[Shard]) -> None:
        """An optimizer is about to update those of the `held` shards that have a gradient."""
        trainable = self.gradients.trainable
        self.backend.note_change([s for s in trainable if s in held and s.may_have_gradient])

    @torch_private.never_compiled
    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self.gradients.before_forward()
        # If the model itself is kept, its forward is now an entry, which must stay outermost.
        rewrap_kept(module for module in self.plan.kept if module is not self.model)
        if not torch_private.in_backward():
            self.backend.check_storage()
            self._frozen.notice_writes()
        if torch.is_grad_enabled():
            self._has_trained = True
            self._freezing.notice_changes()
            if self.policy.reproducible:
                self._statistics.refuse_gathering()
            refuse_outer_ddp(shard.param for shard in self.gradients.trainable)
        # A caller who has moved some inputs has left the others where the model wants them, such as lengths.
        device = self.device
        if any(tensor.device == device for tensor in tensors_in((args, kwargs))):
            return args, kwargs
        return map_arguments(lambda tensor: _moved(tensor, device), args, kwargs)

    def _autocast(self) -> AbstractContextManager[object]:
        if self.policy.autocast is None:
            return nullcontext()
        # Without its cache, autocast treats FSDP1's views as it does other backends' parameters.
        return torch.autocast(self.device.type, self.policy.autocast, cache_enabled=False)

    def _on_backward(self) -> None:
        if self.gradients.is_following_a_backward():  # this is called for every parameter
            return
        self._refuse_training_after_a_cast()
        self._wide_sums.cover_backward()
        if self.gradients.begin_backward() and not self._has_trained:
            self.outside.warn_of("This gradient comes from code that ran")

    def _refuse_training_after_a_cast(self) -> None:
        if self.was_widened:
            raise PolicyError(
                "The model has been cast to fp32, so it is no longer stored as its policy says, and cannot train "
                "on. Cast it only before the last save. Earlier, use export(model, path, torch.float32)."
            )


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
