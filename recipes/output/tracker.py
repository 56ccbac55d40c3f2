"""The job's wandb run. Whatever goes wrong with it costs a warning, and never the training."""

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
    def __init__(self, config: Config, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._working = False
        self.run_id: str | None = None

    def start(self, run_id: str | None, table: str) -> None:
        """Continue the run `run_id`, or begin one."""
        self.run_id = run_id
        if self._config.logger.name != "wandb":
            return
        with self._guarded():
            import wandb

            own = {"id": run_id or uuid.uuid4().hex[:12], "name": self._folder.name, "resume": "allow"}
            options: dict[str, Any] = own | {
                key: value for key, value in self._config.logger.options.items() if value is not None
            }
            self.run_id = options["id"]
            if (
                "mode" not in options
                and "WANDB_MODE" not in os.environ
                and not wandb.login(prompt=False, verify=False)
            ):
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

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._working = False
            warnings.warn(f"wandb failed: {brief(error)} metrics.jsonl has every step.", stacklevel=1)
