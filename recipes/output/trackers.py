"""`logger`: where the metrics go beside metrics.jsonl. A tracker that fails costs a warning, and never the run."""

import os
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipes.config import Config
from recipes.errors import brief

_PATIENCE_SECONDS = 60


class Tracker:
    """The interface, which is also `logger=none`.

    Attributes:
        run_id: That of the job's wandb run. Checkpoints keep it, also while another logger is in use.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._working = False
        self.run_id: str | None = None

    def start(self, done: int, run_id: str | None, table: str) -> None:
        """Begin a run, or go on with one after step `done`. `table` is the policy's description."""
        self.run_id = run_id

    def log(self, metrics: dict[str, Any]) -> None:
        """One line of metrics.jsonl."""

    def flush(self) -> None:
        """Before a save: a kill must lose nothing that a resumed run will not log again."""

    def summarise(self, summary: dict[str, Any]) -> None:
        """What summary.json holds."""

    def finish(self, failed: bool) -> None:
        """The last call, which comes even if `start` did not."""

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._working = False
            message = f"{self._config.logger.name} failed: {brief(error)} metrics.jsonl has every step."
            warnings.warn(message, stacklevel=1)


class TensorBoardTracker(Tracker):
    _writer: Any = None

    def start(self, done: int, run_id: str | None, table: str) -> None:
        super().start(done, run_id, table)
        with self._guarded():
            from torch.utils.tensorboard import SummaryWriter

            # Readers drop what an earlier attempt logged from `purge_step` on, since those steps are run again.
            self._writer = SummaryWriter(self._folder / "tensorboard", purge_step=done + 1)
            self._working = True

    def log(self, metrics: dict[str, Any]) -> None:
        if self._working:
            with self._guarded():
                for tag, value in metrics.items():
                    if tag != "step" and isinstance(value, int | float):
                        self._writer.add_scalar(tag, value, metrics["step"])

    def flush(self) -> None:
        if self._working:
            with self._guarded():
                self._writer.flush()

    def finish(self, failed: bool) -> None:
        if self._working:
            with self._guarded():
                self._writer.close()


class WandbTracker(Tracker):
    _run: Any = None

    def start(self, done: int, run_id: str | None, table: str) -> None:
        super().start(done, run_id, table)
        with self._guarded():
            import wandb

            options: dict[str, Any] = {"name": self._folder.name, "resume": "allow"}
            options["id"] = run_id or uuid.uuid4().hex[:12]
            options |= {key: value for key, value in self._config.logger.options.items() if value is not None}
            self.run_id = options["id"]
            has_a_mode = "mode" in options or "WANDB_MODE" in os.environ
            if not has_a_mode and not wandb.login(prompt=False, verify=False):
                options["mode"] = "offline"  # wandb says how to upload it later
            settings = wandb.Settings(
                console="off", init_timeout=_PATIENCE_SECONDS, finish_timeout=_PATIENCE_SECONDS
            )
            self._run = wandb.init(dir=self._folder, settings=settings, **options)
            self._run.config.update(self._config.plain(), allow_val_change=True)
            self._run.summary["policy_table"] = str(table)
            # Not wandb's own step, which cannot go back to a checkpoint's.
            self._run.define_metric("*", step_metric="step")
            self._working = True

    def log(self, metrics: dict[str, Any]) -> None:
        if self._working:
            with self._guarded():
                self._run.log(metrics)

    def summarise(self, summary: dict[str, Any]) -> None:
        if self._working:
            with self._guarded():
                self._run.summary.update(summary)

    def finish(self, failed: bool) -> None:
        if self._run is not None:
            with self._guarded():
                self._run.finish(exit_code=int(failed))


TRACKERS = {"none": Tracker, "tensorboard": TensorBoardTracker, "wandb": WandbTracker}
