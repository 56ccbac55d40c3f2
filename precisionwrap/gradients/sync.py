"""`no_sync`: whether a micro-batch's backward averages the gradients over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager


class Sync:
    """As under torch's DDP, what counts for a backward is where its forward ran."""

    def __init__(self) -> None:
        self._is_wanted = True  # false inside `no_sync`
        self._was_wanted = True  # the same, at the latest forward
        self.reduces = True  # whether the latest forward's backward averages over ranks

    @contextmanager
    def paused(self, enabled: bool) -> Iterator[None]:
        before = self._is_wanted
        self._is_wanted = before and not enabled
        try:
            yield
        finally:
            self._is_wanted = before

    def note_forward(self, must_reduce: bool) -> None:
        self._was_wanted = self._is_wanted
        self.reduces = self._is_wanted or must_reduce

    @property
    def is_last_micro_batch(self) -> bool:
        """Whether both the latest forward and this moment lie outside `no_sync`."""
        return self._was_wanted and self._is_wanted
