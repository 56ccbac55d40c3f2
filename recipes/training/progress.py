"""Where a run stands, and how that is saved and resumed.

Little is state: the learning rate, the order of the data and dropout's seed all follow from the step and
the position. So a run resumes exactly, and at any world size.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import precisionwrap as pw
from precisionwrap.tools import DamagedCheckpoint, read_extra, save_with_files, warn
from recipes.config import Config, with_defaults
from recipes.errors import RecipeError
from recipes.export.model import companion_files
from recipes.job import Job
from recipes.training.optimizers import option_names
from recipes.training.reproducible import product_switches, threads_that_matter

DEMO_STEPS = 30


@dataclass
class Progress:
    step: int = 0
    position: int = 0  # rows of the training stream that have been used
    held_out_before: float | None = None


def last_position(job: Job, progress: Progress) -> int:
    """Where in the training stream the run ends."""
    config = job.config
    if config.max_steps is None and (config.epochs or not config.dataset.is_demo):
        return math.ceil((config.epochs or 1) * len(job.data.train))
    return progress.position + ((config.max_steps or DEMO_STEPS) - progress.step) * config.global_batch


def save(job: Job, model: nn.Module, optimizer: Optimizer, progress: Progress) -> None:
    with job.world.together():
        job.log.flush()
    extra = {
        "progress": dataclasses.asdict(progress),
        "data": job.data.identity,
        "config": job.config.plain(),
        "arithmetic": _arithmetic(job),
        "wandb": job.log.tracker.run_id,
    }
    path = job.folder.checkpoint(progress.step)
    with job.world.together():
        files = companion_files(job, model) if job.world.rank == 0 else {}
    save_with_files(path, model, optimizer, extra, files, trainable_only=job.config.lora is not None)
    job.folder.prune()


def with_saved_length(config: Config, checkpoints: list[Path]) -> Config:
    """A run that is resumed with `max_seq_len=null` keeps the value that it was saved with."""
    if config.max_seq_len is not None:
        return config
    for path in checkpoints:
        with suppress(DamagedCheckpoint):  # `resume` tells of it
            extra = read_extra(path)
            if isinstance(extra, dict) and "progress" in extra:
                return config.model_copy(update={"max_seq_len": extra["data"]["max_seq_len"]})
    return config


def resume(job: Job, model: nn.Module, optimizer: Optimizer) -> tuple[Progress, str | None]:
    """Load the checkpoint that the run starts from, if any. Also gives its wandb run's id."""
    if not job.folder.starts:
        if job.config.resume:
            job.log.say("There is no checkpoint yet, so the run starts at its beginning.")
        return Progress(), None
    # The command line outranks the checkpoint, which brings its own weight decay and betas.
    asked = [
        {k: v for k, v in group.items() if k in option_names(job.config.optimizer)}
        for group in optimizer.param_groups
    ]
    path, extra, damaged = _load_newest_whole(job, model, optimizer)
    for group, options in zip(optimizer.param_groups, asked, strict=True):
        group.update(options)
    if not isinstance(extra, dict) or "progress" not in extra:
        raise RecipeError(f"{path} was not saved by a recipe. Export it, and give that as model.name.")
    job.data.require_same(extra["data"], path, job.config.dataset)
    progress = Progress(**extra["progress"])
    if last_position(job, progress) < progress.position:
        raise RecipeError(f"{path} is past the end of this run. Raise max_steps or epochs.")
    changes = "".join(f"\n  {line}" for line in _changes(with_defaults(extra["config"]), job.config.plain()))
    job.log.say(f"Resuming after step {progress.step}, from {path}{changes}")
    if job.config.policy.reproducible:
        _warn_if_parting(extra.get("arithmetic", {}), _arithmetic(job))
    job.folder.resume_from = path
    job.folder.set_aside(damaged)
    return progress, extra["wandb"]


def _arithmetic(job: Job) -> dict[str, Any]:
    """What a reproducible run's bits depend on, and a change of layout or machine may alter unnoticed."""
    return {
        "batch_size": job.config.batch_size,
        "nproc x grad_accum": job.config.micro_batches,
        "the kind of device": job.world.device.type,
        "the number of threads": threads_that_matter(job.world.device),
        "torch": str(torch.__version__),
        **product_switches(job.world.device),
    }


def _warn_if_parting(old: dict[str, Any], new: dict[str, Any]) -> None:
    recorded = {key: value for key, value in new.items() if key in old}
    if changes := "; ".join(_changes(old, recorded)):
        warn(f"From here this run's bits will differ from an unbroken one's: {changes}.")


def _load_newest_whole(job: Job, model: nn.Module, optimizer: Optimizer) -> tuple[Path, Any, list[Path]]:
    """Gives the checkpoint that was loaded, its `extra`, and the newer ones, which are damaged."""
    damaged: list[Path] = []
    for path in job.folder.starts:
        try:
            return path, pw.load_checkpoint(path, model, optimizer), damaged
        except DamagedCheckpoint as error:
            problem = error.problem
            job.log.say(f"{path.name} is damaged, and is passed over: {problem}.")
            damaged.append(path)
    raise RecipeError(
        f"There is no whole checkpoint to resume from: {problem}. Copy it again, or start afresh in another "
        "output_dir."
    )


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif old.get(key) != value and key not in ("resume", "output_dir"):
            yield f"{prefix}{key} was {old.get(key)}, and is now {value}"
