"""What one of our optimizers asks of the backward that it is running."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from precisionwrap.backends.base import Backend
from precisionwrap.gradients.early_use import Updater


class Request(NamedTuple):
    scale: float  # of the loss
    average: bool  # over ranks; otherwise gradients are summed
    updaters: Mapping[Backend, Updater]  # for each model that it updates during backward


# Not thread-local: autograd runs a backward's hooks on threads of its own.
_running: Request | None = None


def running() -> Request | None:
    """`None` in a plain `loss.backward()`."""
    return _running


@contextmanager
def making(request: Request) -> Iterator[None]:
    global _running
    before, _running = _running, request
    try:
        yield
    finally:
        _running = before
