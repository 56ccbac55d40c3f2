"""`profile`: a trace of one step, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from recipes.errors import RecipeError, writing
from recipes.job import Job


def require_step_to_profile(job: Job, steps: int) -> None:
    if job.config.profile is not None and job.config.profile > steps:
        raise RecipeError(
            f"profile is {job.config.profile}, but the run has {steps} steps. Name one of them."
        )


@contextmanager
def profiled_if_asked(job: Job, step: int) -> Iterator[None]:
    """Trace the block on rank 0, if this is the step to profile. The collectives in it show any wait for others."""
    if step != job.config.profile:
        yield
        return
    profiler = torch.profiler.profile(record_shapes=True)
    with profiler if job.world.rank == 0 else nullcontext():
        yield
    path = job.folder.path / f"profile-step-{step:06d}.json"
    with job.world.together():
        if job.world.rank == 0:
            with writing(path):
                profiler.export_chrome_trace(str(path))
    job.log.say(f"The trace of step {step} is in {path}")
