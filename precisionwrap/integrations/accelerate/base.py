"""What any accelerator leaves to a session, be it a Trainer's or a script's: backward and clipping."""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import Tensor, nn

from precisionwrap.errors import PolicyError
from precisionwrap.integrations.session import Session
from precisionwrap.internals import torch_private


class SessionAccelerator(Accelerator):
    """Data loaders, gathering, schedulers and trackers stay with accelerate."""

    session: Session

    @classmethod
    def take_over(cls, accelerator: Any, session: Session) -> None:
        """Change a built accelerator in place. From now on it adds no autocast and no scaler."""
        if not isinstance(accelerator, cls):
            own = type(accelerator)
            accelerator.__class__ = cls if own is Accelerator else type(own.__name__, (cls, own), {})
        accelerator.session, accelerator.native_amp, accelerator.scaler = session, False, None

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        steps = self.gradient_accumulation_steps  # Trainer sets it to 1, and divides by itself
        # Under sync_each_batch, accelerate leaves out the no_sync by which update_in_backward knows to wait.
        with self.session.no_sync(enabled=not self.sync_gradients):
            self.session.backward(loss if steps == 1 else loss / steps, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        self.session.unscale()

    # Wrapping has made torch's own functions exact. They also take tensors from outside the policy.

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Iterable[Tensor], clip_value: float) -> None:
        nn.utils.clip_grad_value_(parameters, clip_value)

    def _compiled_as_asked(self, model: nn.Module) -> Any:
        plugin = self.state.dynamo_plugin
        if plugin.backend == DynamoBackend.NO or torch_private.uncompiled(model) is not model:
            return model
        if plugin.use_regional_compilation:
            raise PolicyError(
                "Regional compilation would train a copy of the wrapped model. Turn it off, and call "
                "`block.compile()` on each block before training."
            )
        return torch.compile(model, **plugin.to_kwargs())
