"""The parts of a Trainer's accelerator that the policy takes over: wrapping, backward and clipping."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from torch.optim import Optimizer

from precisionwrap.clipping.clip import clip_by_norm, clip_by_value
from precisionwrap.errors import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.optim.optimizer import WrappedOptimizer, wrap_optimizer
from precisionwrap.runtime.runtime import Runtime, is_wrapped, runtime_of
from precisionwrap.shards.shard import Shard
from precisionwrap.wrap import no_sync


class PolicyAccelerator(Accelerator):
    """Data loaders, gathering and models that are not under the policy stay with accelerate."""

    trainer: Any

    @classmethod
    def take_over(cls, trainer: Any) -> None:
        accelerator = trainer.accelerator
        if not isinstance(accelerator, cls):
            own = type(accelerator)
            accelerator.__class__ = cls if own is Accelerator else type(own.__name__, (cls, own), {})
        accelerator.trainer, accelerator.native_amp, accelerator.scaler = trainer, False, None

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if not is_wrapped(torch_private.uncompiled(model)):
            return super().prepare_model(model, device_placement, evaluation_mode)
        self._models.append(model)
        plugin = self.state.dynamo_plugin
        if plugin.backend == DynamoBackend.NO or torch_private.uncompiled(model) is not model:
            return model
        if plugin.use_regional_compilation:
            raise PolicyError(
                "Regional compilation would train a copy of the wrapped model. Turn it off, and call "
                "`block.compile()` on each block before training."
            )
        return torch.compile(model, **plugin.to_kwargs())

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        if isinstance(optimizer, WrappedOptimizer):
            return optimizer
        wrapped = wrap_optimizer(optimizer, self.trainer.model)
        # Callbacks look for accelerate's attribute, and Trainer for the modes of a schedule-free optimizer.
        modes = {name: getattr(optimizer, name) for name in ("train", "eval") if hasattr(optimizer, name)}
        vars(wrapped).update(modes, optimizer=optimizer)
        return wrapped

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps = self.gradient_accumulation_steps  # Trainer sets it to 1, and divides by itself
        # Under sync_each_batch, Trainer leaves out the no_sync by which update_in_backward knows to wait.
        with no_sync(self.trainer.model, enabled=not self.sync_gradients):
            self.trainer.optimizer.backward(loss if steps == 1 else loss / steps, **kwargs)

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return no_sync(self.trainer.model)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        report = getattr(self.trainer.optimizer, "last_step", None)
        return report is not None and report.skipped

    def unscale_gradients(self, optimizer: Any = None) -> None:
        runtime_of(self.trainer.model).gradients.unscale()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_by_norm(*self._shards_of(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        clip_by_value(*self._shards_of(parameters), clip_value)

    def _shards_of(self, parameters: Iterable[Tensor]) -> tuple[list[Runtime], list[Shard]]:
        runtime = runtime_of(self.trainer.model)
        chosen = {id(param) for param in ([parameters] if isinstance(parameters, Tensor) else parameters)}
        return [runtime], [shard for shard in runtime.gradients.trainable if id(shard.param) in chosen]


def remove_autocast(model: nn.Module) -> nn.Module:
    """Undo `prepare_model`, which puts accelerate's own autocast around `forward`, and may compile the model."""
    model = torch_private.uncompiled(model)
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")
    return model
