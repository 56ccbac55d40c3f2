"""Taking one step, whether in one batch or, under `update_in_backward`, in one for each unit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from precisionwrap.optim.step.roster import Roster
from precisionwrap.optim.step.stepper import Batch
from precisionwrap.runtime.model_set import ModelSet


class Outcome(NamedTuple):
    """What became of a step. It is the same on all ranks."""

    norm: float  # of all the gradients, unscaled and before clipping
    skipped: bool  # whether no tensor is updated
    not_finite: str | None  # names gradients that are not finite, whose tensors stay as they were
    ranks_parted: bool = False  # whether ranks called different units


class Step:
    """Hands batches to the steppers. Each tensor comes in one batch, and all batches share one count."""

    def __init__(self, models: ModelSet, roster: Roster) -> None:
        self._models, self._roster = models, roster
        self._count: int | None = None  # taken at the first batch, which only a step's last backward has

    def update(self, batch: Batch, *, is_whole: bool = False) -> None:
        """A batch that `is_whole` fires each optimizer's step hooks. Otherwise `hooks` does so, once."""
        if self._count is None:
            self._count = self._models.count_update()
        self._models.note_update_of(batch.factors)
        steppers = self._roster.steppers
        for stepper in steppers:
            own = batch if len(steppers) == 1 else batch.only(stepper.groups)
            if is_whole:
                stepper.step(own, self._count)
            else:
                stepper.update(own, self._count)

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stepper in self._roster.steppers:
                stack.enter_context(stepper.hooks())
            yield
