"""The optimizer that `prepare` returns."""

import operator
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.integrations.parameters import Successors, has_stepped
from precisionwrap.integrations.session import Session
from precisionwrap.optim.guards import params_of
from precisionwrap.optim.optimizer import StepReport, WrappedOptimizer
from precisionwrap.runtime import registry
from precisionwrap.runtime.runtime import Runtime


class PreparedOptimizer(AcceleratedOptimizer):
    """As accelerate's, it steps and clears only when gradients are synchronised, and `optimizer` is the script's.

    A script may prepare its models later, so the wrapped optimizer that does the work is made once they are there.
    """

    def __init__(self, optimizer: Optimizer, session: Session, successors: Successors) -> None:
        super().__init__(optimizer, device_placement=False)
        self._session, self._successors = session, successors
        self._wrapped = optimizer if isinstance(optimizer, WrappedOptimizer) else None
        self._models: list[Runtime] = []  # those that it has been wrapped with
        self._groups_wrapped = len(optimizer.param_groups)
        # What a script has loaded before `prepare` waits here, while the parameters change.
        self._earlier_state = None
        if self._wrapped is None and has_stepped(optimizer):
            self._earlier_state = optimizer.state_dict()
            optimizer.state.clear()

    @property
    def is_wrapped(self) -> bool:
        return self._wrapped is not None

    def wrap_if_ready(self) -> None:
        """So that what is wrong with an optimizer comes out in `prepare`."""
        if self._wrapped is None and not self._outsiders():
            self._wrap()

    @property
    def under_policy(self) -> WrappedOptimizer:
        if self._wrapped is None:
            return self._wrap()
        if len(self.param_groups) > self._groups_wrapped:
            self._wrapped = self._with_new_groups(self._wrapped)
        return self._wrapped

    def _wrap(self) -> WrappedOptimizer:
        self._refuse_outsiders()
        self._models, self._groups_wrapped = self._session.runtimes, len(self.param_groups)
        self._successors.update(self.optimizer)
        self._wrapped = self._session.wrap_optimizer(self.optimizer)
        if self._earlier_state is not None:
            self._wrapped.load_state_dict(self._earlier_state)
            self._earlier_state = None
        return self._wrapped

    def _with_new_groups(self, wrapped: WrappedOptimizer) -> WrappedOptimizer:
        """A group may be of a model that was prepared later. The optimizer is then wrapped again, with that too."""
        self._refuse_outsiders()
        groups, count = self.param_groups, self._groups_wrapped
        added = groups[count:]
        for group in added:
            group["params"] = self._successors.current(group["params"])
        self._groups_wrapped = len(groups)
        if all(registry.runtime_for(param) in self._models for param in params_of(self)):
            return wrapped
        del groups[count:]  # for a moment, since the old wrapper refuses them
        try:
            own_state = wrapped.own_state()
        finally:
            groups += added
        self._models = self._session.runtimes
        again = self._session.wrap_optimizer(wrapped.optimizers[0])
        again.load_own_state(own_state)
        again.last_step = wrapped.last_step
        return again

    def _outsiders(self) -> list[Tensor]:
        params = self._successors.current(params_of(self))
        return [param for param in params if registry.runtime_for(param) is None]

    def _refuse_outsiders(self) -> None:
        if outsiders := self._outsiders():
            raise PolicyError(
                f"A prepared {type(self.optimizer).__name__} holds a tensor of shape {list(outsiders[0].shape)} "
                "from no prepared model, so ranks would not share its gradient. Pass its module to "
                "accelerator.prepare too, or if it stays frozen, leave it out of the optimizer. A bare parameter "
                "must first be put into a module."
            )

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy or a pickle is the script's own optimizer, outside the policy, as one of a model is."""
        if any(runtime.backend.is_sharded for runtime in self._models):
            raise PolicyError(
                "This rank holds only shards of the optimizer's state, so it cannot be copied or pickled. "
                'Call accelerator.save_state on every rank, or pass backend="ddp".'
            )
        return operator.getitem, ((self.optimizer,), 0)

    # accelerate's interface

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.under_policy.step(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.under_policy.zero_grad(set_to_none is None or set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self.under_policy.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.under_policy.load_state_dict(state_dict)

    @property
    def step_was_skipped(self) -> bool:
        return self.last_step is not None and self.last_step.skipped

    # The wrapped optimizer's

    @property
    def last_step(self) -> StepReport | None:
        return None if self._wrapped is None else self._wrapped.last_step

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.under_policy.backward(loss, **kwargs)
