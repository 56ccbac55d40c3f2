"""A job's one output folder, and the checkpoints in it. Rank 0 decides, and tells the others."""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import filelock

from precisionwrap.base.world import World
from recipes.config import Config
from recipes.errors import RecipeError, explained


class RunFolder:
    """`resume_from` is the checkpoint that the run starts at, if any."""

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._world = config, world
        # Each rank has read its own clock for the default name.
        self.path = world.gather(config.output_dir)[0]
        self.resume_from: Path | None = None
        self._find_start()  # now, to fail before the data is read

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, and keep other jobs out of it. The lock ends with the process, however it ends."""
        with ExitStack() as stack:
            with self._world.together():
                if self._world.rank == 0:
                    stack.callback(self._lock().release)
            self._find_start()  # again: the last holder may have saved since
            with self._world.together():
                if not (self.path / ".lock").exists():
                    raise RecipeError(
                        f"Rank {self._world.rank} cannot see {self.path}. Every rank writes its part of the "
                        "model there, so put output_dir on a disk that all nodes share."
                    )
            yield

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def prune(self) -> None:
        keep = self._config.keep_checkpoints
        with self._world.together():
            if self._world.rank == 0 and keep is not None:
                with writing(self.path):
                    for old in checkpoints(self.path)[:-keep]:
                        # Renamed first, so that a kill leaves no half of one under a checkpoint's name.
                        shutil.rmtree(old.rename(old.with_name(f".old-{old.name}")))

    def _lock(self) -> filelock.BaseFileLock:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock")
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise RecipeError(
                    f"Another job writes to {self.path}. Stop it, or give another output_dir."
                ) from None
            for unfinished in (self.path / "checkpoints").glob(".*step-*"):
                shutil.rmtree(unfinished)
        return lock

    def _find_start(self) -> None:
        with self._world.together():
            start = self._start() if self._world.rank == 0 else None
        self.resume_from = self._world.gather(start)[0]

    def _start(self) -> Path | None:
        resume, own = self._config.resume, checkpoints(self.path)
        start = own[-1].resolve() if resume and own else None
        if isinstance(resume, Path):
            found = [resume] if (resume / "manifest.json").is_file() else checkpoints(resume)
            if not found:
                raise RecipeError(
                    f"resume is '{resume}', which is neither a checkpoint nor a run's folder with one. "
                    "Give a path such as RUN/checkpoints/step-000100."
                )
            start = found[-1].resolve()
        if own and own[-1].resolve() == start:
            return start
        if own:
            raise RecipeError(
                f"{self.path} holds checkpoints up to {own[-1].name}, which this run would overwrite. "
                "Continue from the newest with resume=true, move them away, or give another output_dir."
            )
        if (self.path / "model").exists():
            raise RecipeError(
                f"{self.path} holds a finished run's model, and no checkpoint. Delete it, or give another "
                "output_dir."
            )
        return start


def checkpoints(run: Path) -> list[Path]:
    """Oldest first. A save appears under its name only when it is complete."""
    folder = run / "checkpoints" if (run / "checkpoints").is_dir() else run
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def writing(path: Path) -> AbstractContextManager[None]:
    return explained(f"{path} cannot be written", "Free some space, or give another output_dir.", OSError)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only when it is whole."""
    staging, old = (path.with_name(f".{path.name}.{word}") for word in ("new", "old"))
    with writing(path):
        for leftover in (staging, old):
            shutil.rmtree(leftover, ignore_errors=True)
        yield staging
        if path.exists():
            path.rename(old)
        staging.rename(path)
        shutil.rmtree(old, ignore_errors=True)
