"""`keep_best`: an export of the evaluated step with the lowest held-out loss."""

import hashlib
import json
import math
from typing import Any

from precisionwrap.tools import write_durably
from recipes.errors import RecipeError, writing
from recipes.export.model import export_to
from recipes.job import Job
from recipes.output.folder import BEST_RECORD


class BestModel:
    """Keeps output_dir/best, and a record in it of its step and loss.

    The record is not in the checkpoints, since the best step may be later than the last one that was saved.
    """

    def __init__(self, job: Job, model: Any) -> None:
        if not len(job.data.held_out):
            raise RecipeError(
                "keep_best is true, but no example is held out. Set dataset.held_out or dataset.held_out_path."
            )
        self._job, self._model = job, model
        self._file = job.folder.path / BEST_RECORD
        self._examples = _digest(job)
        self._step: int | None = None
        self._loss = math.inf
        if job.folder.starts:
            self._step, self._loss = job.world.from_rank_0(self._read_record())

    def offer(self, step: int, loss: float) -> None:
        """Export the model as it is, if this held-out loss is the lowest yet. Collective."""
        if not loss < self._loss:  # NaN is never the lowest
            return
        job = self._job
        job.folder.require_still_ours()
        export_to(self._file.parent, job, self._model)
        self._step, self._loss = step, loss
        record = {"step": step, "held_out_loss": loss, "held_out_examples": self._examples}
        with job.world.together():
            if job.world.rank == 0:
                with writing(self._file):
                    write_durably(self._file, json.dumps(record).encode())
        job.log.say(f"That is the lowest yet, so step {step} is in {self._file.parent}")

    def summary(self) -> dict[str, Any]:
        return {"best_step": self._step, "best_held_out_loss": self._loss}

    def _read_record(self) -> tuple[int | None, float]:
        """Of an earlier attempt. A loss on other examples cannot be compared, and a kill may have cut the file."""
        try:
            record = json.loads(self._file.read_bytes())
            if record["held_out_examples"] == self._examples:
                return record["step"], record["held_out_loss"]
        except (OSError, ValueError, KeyError):
            pass
        return None, math.inf


def _digest(job: Job) -> str:
    digest, rows = hashlib.sha256(), job.data.held_out
    for index in range(len(rows)):
        for tokens in rows[index]:
            digest.update(tokens.ids.tobytes() + tokens.is_target.tobytes())
    return digest.hexdigest()[:16]
