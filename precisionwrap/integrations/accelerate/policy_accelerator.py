"""A script's own Accelerator under a policy: what `prepare` does, and the calls that take what it returned."""

import re
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.integrations.accelerate.optimizer import PreparedOptimizer
from precisionwrap.integrations.accelerate.patterns import settings_for
from precisionwrap.integrations.accelerate.saving import SavingAccelerator
from precisionwrap.integrations.parameters import Successors
from precisionwrap.integrations.session import Session
from precisionwrap.internals import modules, torch_private
from precisionwrap.optim.guards import params_of
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime, is_wrapped, runtime_of
from precisionwrap.wrapped import WrappedModel

_DTYPES_DIFFER = re.compile("BFloat16|Half|mixed dtype")  # in torch's errors


class PolicyAccelerator(SavingAccelerator):
    """Every model and optimizer that it prepares joins its session, in any order and in any number of calls."""

    _successors: Successors
    _ours: weakref.WeakSet[Runtime]  # all that it has wrapped, also before `free_memory`
    _let_go: list[weakref.ref[PreparedOptimizer]]  # by `free_memory`, with nothing prepared since

    @classmethod
    def take_over(cls, accelerator: Any, session: Session) -> None:
        super().take_over(accelerator, session)
        accelerator._successors, accelerator._ours = Successors(), weakref.WeakSet()
        accelerator._let_go = []

    def has_prepared(self) -> bool:
        """Whether it holds a model or an optimizer. This can be asked of a plain Accelerator too."""
        return bool(self._models or self._optimizers)

    def wrapped_optimizers(self) -> list[WrappedOptimizer]:
        # Some scripts call `free_memory` only to empty the device's cache, and train on.
        in_use = self._optimizers or [ref() for ref in self._let_go]
        return [optimizer.under_policy for optimizer in in_use if optimizer is not None]

    # Preparing

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        # The optimizers come first, and so let go of each whole weight as it is sharded.
        args = tuple(self._add_optimizer(arg) if isinstance(arg, Optimizer) else arg for arg in args)
        self._add_models([arg for arg in args if isinstance(arg, nn.Module)])
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not _has_weights(model):  # A loss or a metric is only moved, and needs no DDP.
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        self._add_models([model])
        runtime = runtime_of(model)
        if runtime.model not in self._models:
            self._models.append(runtime.model)  # hooks get the script's own object, as ever
        if (compiled := self._compiled_as_asked(runtime.model)) is not runtime.model:
            return compiled
        # On several ranks a script expects DDP's `module` and `no_sync`, and on one its own object.
        return self.session.models[self._prefix_of(runtime)] if self.use_distributed else runtime.model

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        prepared = self._add_optimizer(optimizer)
        if self.session.models:
            prepared.wrap_if_ready()
        return prepared

    def _add_optimizer(self, optimizer: Optimizer) -> PreparedOptimizer:
        for known in self._optimizers:
            if optimizer in (known, known.optimizer):
                return known
        if not isinstance(optimizer, PreparedOptimizer):
            optimizer = PreparedOptimizer(optimizer, self.session, self._successors)
        self._optimizers.append(optimizer)
        return optimizer

    def _add_models(self, given: Sequence[nn.Module]) -> None:
        session = self.session
        new = [model for model in dict.fromkeys(given) if _has_weights(model) and not self._has(model)]
        _refuse_shared_weights([model for model in new if not _is_under_a_policy(model)])
        if new:
            self._let_go = []
        everyone = [*(runtime.model for runtime in session.runtimes), *new]
        prefixes = {model: f"model-{index}." for index, model in enumerate(new, start=len(session.models))}
        # A frozen model may be the reference of a trained one, which must then be wrapped before it.
        for model in sorted(new, key=_is_frozen):
            if _is_under_a_policy(model):
                session.models[prefixes[model]] = self._take_back(model)
                continue
            waiting = [each.optimizer for each in self._optimizers if not each.is_wrapped]
            with self._successors.recording(model):
                session.wrap_model(
                    model,
                    prefixes[model],
                    optimizers=waiting,
                    settings=settings_for(model, everyone, session.policy, session.backend),
                    reference_of=self._trained_twin(model, waiting),
                )
            self._ours.add(runtime_of(model))

    def _has(self, model: nn.Module) -> bool:
        return _is_under_a_policy(model) and runtime_of(model) in self.session.runtimes

    def _prefix_of(self, runtime: Runtime) -> str:
        return next(prefix for prefix, model in self.session.models.items() if runtime_of(model) is runtime)

    def _take_back(self, model: nn.Module) -> WrappedModel:
        if runtime_of(model) not in self._ours:
            raise PolicyError(
                "This model is wrapped already, by wrap_model or by another accelerator. Give prepare the plain "
                "model: it applies the policy itself."
            )
        return WrappedModel(runtime_of(model))

    def _trained_twin(self, model: nn.Module, optimizers: list[Optimizer]) -> Runtime | None:
        """The trained model whose reference this is: it has the same tensors, all frozen and in no optimizer."""
        held = {id(param) for optimizer in optimizers for param in params_of(optimizer)}
        if any(param.requires_grad or id(param) in held for param in model.parameters()):
            return None
        shapes = {next(iter(slots)): param.shape for param, slots in modules.held(model)}
        for runtime in self.session.runtimes:
            if runtime.gradients.trainable and shapes == {
                plan.name: plan.shape for plan in runtime.plan.params
            }:
                return runtime
        return None

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(
            runtime_of(model).model if isinstance(model, WrappedModel) else model, *args, **kwargs
        )

    def free_memory(self, *objects: Any) -> Any:
        self.session.models.clear()
        self._let_go += [weakref.ref(optimizer) for optimizer in self._optimizers if optimizer.is_wrapped]
        return super().free_memory(*objects)

    # A step. A script may hold lists of parameters from before `prepare`.

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if kwargs.get("inputs") is not None:
            kwargs["inputs"] = self._successors.current(kwargs["inputs"])
        super().backward(loss, **kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return super().clip_grad_norm_(self._successors.current(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        super().clip_grad_value_(self._successors.current(parameters), clip_value)

    @contextmanager
    def autocast(self, autocast_handler: Any = None) -> Iterator[None]:
        """It does nothing, and says so if a model that is not prepared relied on it."""
        try:
            yield
        except RuntimeError as error:
            if self.mixed_precision == "no" or not _DTYPES_DIFFER.search(str(error)):
                raise
            raise PolicyError(
                f"{error}. Under a policy, accelerator.autocast() casts nothing. If this is in a model that is "
                "not prepared, pass it to accelerator.prepare too, or put torch.autocast around its call."
            ) from error

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        if isinstance(model, nn.Module) and _is_under_a_policy(model):
            return runtime_of(model).gradients.without_sync()
        return super().no_sync(model)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.use_distributed and not (self.even_batches if even_batches is None else even_batches):
            raise PolicyError(
                "join_uneven_inputs lets ranks take different numbers of steps, but under a policy every rank "
                "takes part in each. Leave even_batches=True, which pads the data."
            )
        return super().join_uneven_inputs([], even_batches)


def _refuse_shared_weights(models: Sequence[nn.Module]) -> None:
    """Each model is stored and reduced by itself, so a weight that two of them hold would become two weights."""
    taken: set[int] = set()
    for model in models:
        for name, param in model.named_parameters():
            if id(param) in taken or registry.was_wrapped(param) or registry.replaced_name(param):
                raise PolicyError(
                    f"{name} of {type(model).__name__} also belongs to another model under the policy. Put "
                    "models that share weights into one module, whose forward calls them, and prepare only that."
                )
        taken.update(map(id, model.parameters()))


def _has_weights(model: nn.Module) -> bool:
    return next(model.parameters(), None) is not None


def _is_frozen(model: nn.Module) -> bool:
    return not any(param.requires_grad for param in model.parameters())


def _is_under_a_policy(model: nn.Module) -> bool:
    return is_wrapped(model) or is_wrapped(torch_private.uncompiled(model))
