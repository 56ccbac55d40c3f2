"""What a run tells: the terminal, metrics.jsonl, summary.json and the tracker. Only rank 0 speaks."""

import atexit
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from tqdm import tqdm

from precisionwrap.tools import Group
from recipes.config import Config
from recipes.errors import RecipeError, is_failure, writing
from recipes.output.folder import write_config
from recipes.output.trackers import TRACKERS


class Log:
    """Every rank calls it, and only rank 0's writes anything."""

    def __init__(self, folder: Path, config: Config, world: Group) -> None:
        self._folder, self._config, self._speaks = folder, config, world.rank == 0
        self._file: IO[str] | None = None
        self._bar: tqdm | None = None
        self.tracker = TRACKERS[config.logger.name](config, folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        # A disk that has ended the run fails again here, and would hide the cause.
        with suppress(RecipeError):
            self.end_steps()
        if is_failure(error) and self._config.nproc > 1:
            # wandb may take a minute. First show the error, and tell the ranks that are waiting.
            atexit.register(self.tracker.finish, failed=True)
        else:
            self.tracker.finish(failed=kind is not None)

    def say(self, text: str) -> None:
        if self._speaks:
            with on_terminal():
                tqdm.write(text)
                sys.stdout.flush()

    def begin_steps(
        self, done: int, steps: int, checkpoint: Path | None, table: str, run_id: str | None
    ) -> None:
        """Write the config, and the metrics that led to `checkpoint`. Steps after it will be run again."""
        if not self._speaks:
            return
        path, staging = self._folder / "metrics.jsonl", self._folder / ".metrics.jsonl"
        write_config(self._folder, self._config)
        with writing(self._folder):
            with staging.open("w") as file:
                if checkpoint is not None:
                    file.writelines(_history(checkpoint.parent.parent / path.name, done))
            self._file = staging.replace(path).open("a", buffering=1)
        self.tracker.start(done, run_id, table)
        # A batch system's log file gets a line now and then, not ten a second.
        interval = 0.1 if sys.stderr.isatty() else 10
        self._bar = tqdm(total=steps, initial=done, unit="step", mininterval=interval, dynamic_ncols=True)

    def step(self, metrics: dict[str, Any]) -> None:
        if self._file is None or self._bar is None:
            return
        with writing(self._folder / "metrics.jsonl"):
            self._file.write(_json(metrics) + "\n")
        self.tracker.log(metrics)
        shown = {"loss": f"{metrics['loss']:.4f}", "tokens/s": f"{metrics['tokens_per_second']:,.0f}"}
        self._bar.set_postfix(shown, refresh=False)
        with on_terminal():
            self._bar.update()

    def flush(self) -> None:
        """Before a save, so that a checkpoint never outlives the lines that led to it."""
        if self._file is not None:
            with writing(self._folder / "metrics.jsonl"):
                os.fsync(self._file.fileno())
            self.tracker.flush()

    def end_steps(self) -> None:
        if self._bar is not None:
            with on_terminal():
                self._bar.close()
        file, self._file, self._bar = self._file, None, None
        if file is not None:
            with writing(self._folder / "metrics.jsonl"):
                file.close()

    def summarise(self, summary: dict[str, Any]) -> None:
        if self._speaks:
            with writing(path := self._folder / "summary.json"):
                path.write_text(_json(summary) + "\n")
            self.tracker.summarise(summary)


@contextmanager
def on_terminal() -> Iterator[None]:
    """A hang-up takes the terminal away, and Ctrl-C ends a `| tee`. The run must live on to save."""
    try:
        yield
    except OSError:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Or Python would fail on the unwritten text when it exits.
                with open(os.devnull, "w") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())


def _json(values: dict[str, Any]) -> str:
    """JSON has no infinity or NaN, so a skipped step's norm is null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()}
    )


def _history(path: Path, last: int) -> Iterator[str]:
    if not path.is_file():  # the checkpoint was moved out of its run
        return
    with path.open(errors="replace") as file:
        for line in file:
            try:
                if json.loads(line)["step"] <= last:
                    yield line.rstrip("\n") + "\n"
            except (ValueError, KeyError, TypeError):  # a kill cut the line short
                continue
