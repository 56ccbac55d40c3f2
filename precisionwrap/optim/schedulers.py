"""torch's schedulers that cycle the momentum, on a wrapped optimizer whose inner ones name it differently."""

import functools
import inspect
from typing import Any

from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from precisionwrap.errors import PolicyError


@functools.cache
def watch_momentum_cycles() -> None:
    for scheduler in (CyclicLR, OneCycleLR):
        scheduler.__init__ = _checking(scheduler.__init__)  # type: ignore[method-assign]


def _checking(constructor: Any) -> Any:
    @functools.wraps(constructor)
    def checked(scheduler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(constructor).bind(scheduler, optimizer, *args, **kwargs).arguments
        inner = getattr(optimizer, "optimizers", ())
        if given.get("cycle_momentum", True) and len({"betas" in each.defaults for each in inner}) > 1:
            raise PolicyError(
                f"{type(scheduler).__name__} cycles either `betas` or `momentum` in all groups, but "
                f"{' and '.join(type(each).__name__ for each in inner)} have one each. Build a scheduler on each "
                "inner optimizer, or pass cycle_momentum=False."
            )
        constructor(scheduler, optimizer, *args, **kwargs)

    return checked
