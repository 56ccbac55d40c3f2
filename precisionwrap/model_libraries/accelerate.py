"""Keeping a wrapped model from a plain Accelerator, whose autocast, scaler and saves would ignore the policy."""

from typing import Any, NoReturn

from torch import nn

from precisionwrap.errors import PolicyError


def forbid_plain_prepare(model: nn.Module) -> None:
    """It takes no import of accelerate. A model that accelerate has prepared before is passed over as ever."""
    vars(model).setdefault("_is_accelerate_prepared", _RefusesPrepare())


class _RefusesPrepare:
    """Stands for the flag that `Accelerator.prepare_model` reads first of all."""

    def __bool__(self) -> NoReturn:
        raise PolicyError(
            "A wrapped model was given to a plain Accelerator. Leave out wrap_model and wrap_optimizer, and write "
            "`pw.wrap_accelerator(accelerator, policy)` before prepare. For a Trainer, use wrap_trainer."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a copy of the model is outside the policy
