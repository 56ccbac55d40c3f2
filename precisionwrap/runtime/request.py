"""What one of our optimizers asks of the backward that it is running."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Request(NamedTuple):
    scale: float  # of the loss
    average: bool  # over ranks; otherwise gradients are summed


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
