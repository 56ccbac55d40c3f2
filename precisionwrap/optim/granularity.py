"""What is known of an optimizer's class: what its update depends on, and so how finely its step may be cut."""

import inspect
from enum import Enum, auto

from torch import optim
from torch.optim import Optimizer

from precisionwrap.model_libraries import torchao, transformers

ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam,
    optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD,
)  # fmt: skip
_PER_TENSOR = (optim.Muon, optim.Adafactor)


class Granularity(Enum):
    """What the update of one element depends on."""

    ELEMENTWISE = auto()  # that element's weight, gradient and state
    PER_TENSOR = auto()  # those of its whole tensor
    UNKNOWN = auto()  # anything, so the optimizer is only ever stepped as it is, over all that it holds


def granularity_of(optimizer: Optimizer) -> Granularity:
    if torchao.is_its_optimizer(optimizer):  # its state is quantised in blocks, which cannot be cut
        return Granularity.UNKNOWN
    if getattr(optimizer, "elementwise", any(steps_like(optimizer, base) for base in ELEMENTWISE)):
        return Granularity.ELEMENTWISE
    known = any(steps_like(optimizer, base) for base in _PER_TENSOR) or transformers.is_adafactor(optimizer)
    return Granularity.PER_TENSOR if getattr(optimizer, "per_tensor", known) else Granularity.UNKNOWN


def has_kernel(optimizer: Optimizer) -> bool:
    """Whether one of the fused kernels does what its `step()` would."""
    return steps_like(optimizer, optim.Adam) or steps_like(optimizer, optim.SGD)


def steps_like(optimizer: Optimizer, base: type[Optimizer]) -> bool:
    """Whether it is a `base`, or a subclass that leaves `step` alone."""
    # torch gives each optimizer class its own wrapper around an inherited `step`.
    return isinstance(optimizer, base) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step)
