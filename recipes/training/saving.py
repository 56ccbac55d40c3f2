"""When a run saves: every `save_every` steps, after `save_minutes`, at its end, and when it is told to stop."""

import time

from torch import nn
from torch.optim import Optimizer

from recipes.errors import Stopped
from recipes.job import Job
from recipes.training import progress
from recipes.training.schedule import is_due


class Saver:
    """Saves a run's checkpoints at the right steps.

    Each rank has its own clock, and they differ. So the ranks compare in each step, and go by the earliest.

    Attributes:
        time_is_up: Whether any rank's clock had run out when they last compared.
    """

    def __init__(self, job: Job, model: nn.Module, optimizer: Optimizer) -> None:
        self._job, self._model, self._optimizer = job, model, optimizer
        self._saved_step: int | None = None
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()
        self.time_is_up = False

    def own_clock_has_run_out(self) -> bool:
        """Never save on this alone: the other ranks might go on to the next step."""
        minutes = self._job.config.save_minutes
        return minutes is not None and time.monotonic() - self._since >= 60 * minutes

    def save_if_due(self, now: progress.Progress, is_last: bool) -> None:
        config = self._job.config
        # A job that may be started again saves its last step, so that the next attempt finds it done.
        may_restart = config.save_every or config.resume is True
        if self.time_is_up or is_due(now.step, config.save_every) or (is_last and may_restart):
            self._save(now)
            self._job.stop.compare(self._job.world)  # a signal may have come during the save

    def stop_if_asked(self, now: progress.Progress) -> None:
        """Save and raise `Stopped`, if the ranks have agreed on a stop signal."""
        if number := self._job.stop.agreed:
            self._save(now)
            way_on = f"To go on, add resume=true output_dir={self._job.folder.path}"
            raise Stopped(number, f", and saved step {now.step}. {way_on}")

    def _save(self, now: progress.Progress) -> None:
        if self._saved_step != now.step:
            self._job.folder.require_still_ours()
            progress.save(self._job, self._model, self._optimizer, now)
            self._saved_step = now.step
            self.restart_clock()
