"""`save_minutes`: the time since the last save."""

import time


class SaveClock:
    """Each rank has its own clock, and they differ. So the ranks compare in each step, and go by the earliest.

    Attributes:
        agreed: Whether any rank's clock had run out when they last compared.
    """

    def __init__(self, minutes: float | None) -> None:
        self._minutes = minutes
        self.restart()

    def restart(self) -> None:
        self._since, self.agreed = time.monotonic(), False

    def has_run_out(self) -> bool:
        """By this rank's clock. Never save on this alone: the other ranks might go on to the next step."""
        return self._minutes is not None and time.monotonic() - self._since >= 60 * self._minutes
