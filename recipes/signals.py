"""The signals that ask a run to stop. Once there is work to lose, they are noted, and the run saves first."""

import contextlib
import os
import signal
from types import FrameType
from typing import Any, Self

import torch

from precisionwrap.tools import Group

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]


class StopRequests:
    """From `hold()` until the `with` block ends, a stop signal only sets `mine`.

    Attributes:
        mine: The number of the first signal that this process got, or 0.
        agreed: That of a signal that any rank had got when they last compared, or 0.
    """

    def __init__(self) -> None:
        self.mine = self.agreed = 0
        self._handlers: dict[int, Any] = {}
        self._notice = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def hold(self, notice: str = "") -> None:
        """`notice` goes to standard error when the first signal comes."""
        self._notice = notice.encode()
        for number in STOP_SIGNALS:
            under_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                self._handlers[number] = signal.signal(number, self._note)

    def compare(self, world: Group) -> int:
        """Update `agreed`, and give it. Collective."""
        self.agreed = int(world.stack(torch.tensor([self.mine], device=world.device)).max())
        return self.agreed

    def _note(self, number: int, frame: FrameType | None) -> None:
        # A second signal does not end the run at once, since launchers pass on one that their ranks have too.
        if not self.mine:
            self.mine = number
            with contextlib.suppress(OSError):  # The terminal may be gone.
                os.write(2, self._notice)
