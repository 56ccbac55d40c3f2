"""A Trainer's accelerator. The trainer has wrapped its model by the time that it prepares it."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from precisionwrap.integrations.accelerate.base import SessionAccelerator
from precisionwrap.internals import torch_private
from precisionwrap.optim.optimizer import WrappedOptimizer
from precisionwrap.runtime.runtime import is_wrapped


class TrainerAccelerator(SessionAccelerator):
    """Models that are not under the policy, such as reward models, stay with accelerate."""

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not is_wrapped(torch_private.uncompiled(model)):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self._models.append(model)
        return self._compiled_as_asked(model)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        if isinstance(optimizer, WrappedOptimizer):
            return optimizer
        wrapped = self.session.wrap_optimizer(optimizer)
        # Callbacks look for accelerate's attribute, and Trainer for the modes of a schedule-free optimizer.
        modes = {name: getattr(optimizer, name) for name in ("train", "eval") if hasattr(optimizer, name)}
        vars(wrapped).update(modes, optimizer=optimizer)
        return wrapped

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return self.session.no_sync()

    @property
    def optimizer_step_was_skipped(self) -> bool:
        reports = [optimizer.last_step for optimizer in self.session.optimizers]
        return any(report is not None and report.skipped for report in reports)


def remove_autocast(model: nn.Module) -> nn.Module:
    """Undo `prepare_model`, which puts accelerate's own autocast around `forward`, and may compile the model."""
    model = torch_private.uncompiled(model)
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")
    return model
