"""A job's one output folder, and the checkpoints in it. Rank 0 decides, and tells the others."""

import itertools
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from precisionwrap.tools import Group, is_checkpoint, is_unfinished, move_into_place, remove_checkpoint
from recipes.config import Config
from recipes.errors import RecipeError, writing
from recipes.output import disk
from recipes.output.ownership import Ownership

BEST_RECORD = "best/best.json"


class RunFolder:
    """Where a run writes. It deletes and overwrites only what a run has written.

    Attributes:
        starts: The checkpoints that the run may start at, newest first.
        resume_from: The one that it has loaded, if any.
    """

    def __init__(self, config: Config, world: Group) -> None:
        self._config, self._world = config, world
        # Each rank has read its own clock for the default name.
        self.path = world.from_rank_0(config.output_dir)
        self.starts: list[Path] = []
        self.resume_from: Path | None = None
        self._ownership = Ownership(self.path)
        self._inspect()  # now, to fail before the data is read

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Make the folder, keep other jobs out of it, and prove that a checkpoint can be saved there."""
        with ExitStack() as stack:
            with self._world.together():
                if self._world.rank == 0:
                    disk.try_files(self.path)
                    stack.enter_context(self._ownership.held())
                    self._remove_unfinished_saves()
            self._inspect()  # again: the last holder may have saved since
            disk.try_a_save(_home_of_checkpoints(self.path), self._world)
            yield

    def require_still_ours(self) -> None:
        """Raise if a later job has taken the folder. Collective."""
        with self._world.together():
            if self._world.rank == 0:
                self._ownership.confirm()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def prune(self) -> None:
        keep = self._config.keep_checkpoints
        with self._world.together():
            if self._world.rank == 0 and keep is not None:
                with writing(self.path):
                    for old in list(filter(is_checkpoint, checkpoints(self.path)))[:-keep]:
                        remove_checkpoint(old)

    def set_aside(self, damaged: list[Path]) -> None:
        """Rename this run's damaged checkpoints, whose steps it will run and save again."""
        with self._world.together():
            if self._world.rank == 0:
                with writing(self.path):
                    for path in checkpoints(self.path):
                        if path.resolve() in damaged:
                            names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
                            disk.move(path, next(name for name in names if not name.exists()))

    def _remove_unfinished_saves(self) -> None:
        with writing(self.path):
            for path in filter(is_unfinished, _step_folders(self.path)):
                remove_checkpoint(path)

    def _inspect(self) -> None:
        with self._world.together():
            if self._world.rank == 0:
                own = [path.resolve() for path in checkpoints(self.path)]
                self.starts = self._named_checkpoints(own)[::-1]
                self._refuse_other_run(own)
                self._refuse_foreign_files(resuming=bool(own))
        self.starts = self._world.from_rank_0(self.starts)

    def _named_checkpoints(self, own: list[Path]) -> list[Path]:
        resume = self._config.resume
        if not isinstance(resume, Path):
            return own if resume else []
        found = [resume] if (resume / "manifest.json").is_file() else checkpoints(resume)
        if not found:
            raise RecipeError(
                f"resume is '{resume}', which is neither a checkpoint nor a run's folder with one. "
                "Give a path such as RUN/checkpoints/step-000100."
            )
        return [path.resolve() for path in found]

    def _refuse_other_run(self, own: list[Path]) -> None:
        if own and own[-1:] != self.starts[:1]:
            raise RecipeError(
                f"{self.path} holds checkpoints up to {own[-1].name}, which this run would overwrite. "
                "Continue from the newest whole one with resume=true, move them away, or give another output_dir."
            )
        if not own and is_filled(self.path / "model"):
            raise RecipeError(
                f"{self.path} holds a finished run's model, and no checkpoint. Delete it, or give another "
                "output_dir."
            )
        if (
            self._config.keep_best
            and not own
            and self._config.resume is not True
            and (self.path / BEST_RECORD).exists()
        ):
            raise RecipeError(
                f"{self.path} holds an earlier run's best model. Move it away, or give another output_dir."
            )

    def _refuse_foreign_files(self, resuming: bool) -> None:
        """An earlier run's config.yaml tells which of the names that this run will write are a run's."""
        config, earlier = self._config, _earlier_config(self.path)
        earlier_lora = earlier.get("lora") or {}
        has_merged = earlier_lora.get("merge") and (self.path / "model").exists()
        has_saved_a_base = earlier_lora and earlier["model"]["name"] is None

        unclaimed = []
        if not (earlier or resuming):
            unclaimed += ["config.yaml", "metrics.jsonl", "summary.json"]
        if config.lora and config.lora.merge and not has_merged:
            unclaimed.append("merged")
        if config.lora and config.model.name is None and not has_saved_a_base:
            unclaimed.append("base")
        if config.keep_best and not (earlier.get("keep_best") or (self.path / BEST_RECORD).exists()):
            unclaimed.append("best")
        for name in unclaimed:
            if (self.path / name).exists():
                raise RecipeError(
                    f"{self.path / name} is not this run's, and the run would overwrite it. Move it away, or "
                    "give another output_dir."
                )


def write_config(folder: Path, config: Config) -> None:
    values = config.plain() | {"output_dir": str(folder)}
    with writing(folder):
        staging = folder / ".config.yaml.new"
        staging.write_text(yaml.safe_dump(values, sort_keys=False), "utf-8")
        staging.replace(folder / "config.yaml")


def _earlier_config(folder: Path) -> dict[str, Any]:
    """What `write_config` wrote there, or nothing if the file is missing or another program's."""
    try:
        values = yaml.safe_load((folder / "config.yaml").read_bytes())
        is_a_runs = (
            "param_dtype" in values["policy"] and "name" in values["model"] and "keep_checkpoints" in values
        )
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return {}
    return values if is_a_runs else {}


def checkpoints(run: Path) -> list[Path]:
    """Oldest first, without the saves that did not finish."""
    return [path for path in _step_folders(run) if not is_unfinished(path)]


def _step_folders(run: Path) -> list[Path]:
    found = [
        path for path in _home_of_checkpoints(run).glob("step-*") if re.fullmatch(r"step-\d+", path.name)
    ]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def _home_of_checkpoints(run: Path) -> Path:
    return run / "checkpoints" if (run / "checkpoints").is_dir() else run


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden folder to fill with a model's files. They move to `path` only when all are whole.

    They move one by one, so the disk need not rename a folder, and what a user has added to `path` stays.
    """
    staging = path.with_name(f".{path.name}.new")
    with writing(path):
        shutil.rmtree(staging, ignore_errors=True)  # left by a kill
        staging.mkdir()
        try:
            yield staging
            files = {path / file.relative_to(staging): file for file in staging.rglob("*") if file.is_file()}
            if not path.exists():
                _unfilled_mark(path).write_bytes(b"")
            for file in files:
                file.parent.mkdir(parents=True, exist_ok=True)
            move_into_place(files)
            _unfilled_mark(path).unlink(missing_ok=True)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def is_filled(path: Path) -> bool:
    """Whether the folder exists, and is not one that `staged` began and did not finish."""
    return path.exists() and not _unfilled_mark(path).exists()


def _unfilled_mark(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")
