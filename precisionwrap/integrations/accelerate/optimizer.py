"""The optimizer that `prepare` returns."""

from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError
from precisionwrap.integrations.parameters import Successors, has_stepped
from precisionwrap.integrations.session import Session
from precisionwrap.optim.optimizer import StepReport, WrappedOptimizer
from precisionwrap.runtime import registry


class PreparedOptimizer(AcceleratedOptimizer):
    """As accelerate's, it steps and clears only when gradients are synchronised, and `optimizer` is the script's.

    A script may prepare its models later, so the wrapped optimizer that does the work is made once they are there.
    """

    def __init__(self, optimizer: Optimizer, session: Session, successors: Successors) -> None:
        super().__init__(optimizer, device_placement=False)
        self._session, self._successors = session, successors
        self._wrapped = optimizer if isinstance(optimizer, WrappedOptimizer) else None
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
        return self._wrap() if self._wrapped is None else self._wrapped

    def _wrap(self) -> WrappedOptimizer:
        if outsiders := [param for param in self._outsiders() if param.requires_grad]:
            raise PolicyError(
                f"A prepared {type(self.optimizer).__name__} holds a tensor of shape {list(outsiders[0].shape)} "
                "from no prepared model, so ranks would not share its gradient. Pass its module to "
                "accelerator.prepare too. A bare parameter must first be put into one."
            )
        self._successors.update(self.optimizer)
        self._wrapped = self._session.wrap_optimizer(self.optimizer)
        if self._earlier_state is not None:
            self._wrapped.load_state_dict(self._earlier_state)
            self._earlier_state = None
        return self._wrapped

    def _outsiders(self) -> list[Tensor]:
        params = self._successors.current(p for group in self.param_groups for p in group["params"])
        return [param for param in params if registry.runtime_for(param) is None]

    # accelerate's interface

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.under_policy.step(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.under_policy.zero_grad(set_to_none is None or set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        added = self.param_groups[-1]  # torch has made a plain list of whatever it was given
        added["params"] = self._successors.current(added["params"])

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
