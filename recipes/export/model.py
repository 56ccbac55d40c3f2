"""The exported model's folder: its weights, and the files that prompting it needs."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import precisionwrap as pw
from precisionwrap.tools import save_generation_config
from recipes.job import Job
from recipes.model.hub import processor_files
from recipes.output.folder import staged


def export_model(job: Job, model: Any) -> None:
    path = job.folder.path / "model"
    export_to(path, job, model)
    job.log.say(f"The trained {'adapters are' if job.config.lora else 'model is'} in {path}")


def export_to(path: Path, job: Job, model: Any) -> None:
    """The weights and the tokenizer appear in `path` together, or not at all. Collective."""
    world = job.world
    with ExitStack() as stack:
        with world.together():
            staging = stack.enter_context(staged(path)) if world.rank == 0 else path
        pw.export(model, world.from_rank_0(staging))
        with world.together():
            if world.rank == 0:
                save_companions(job, model.generation_config, staging)
                stack.close()


def save_companions(job: Job, generation_config: Any, folder: Path) -> None:
    """What prompting the model needs: the tokenizer, the tokens to stop on, and any processor of images or audio."""
    job.tokenizer.save_pretrained(folder)
    save_generation_config(generation_config, folder)
    for file in processor_files(job.config.model, download=False):
        shutil.copyfile(file, folder / file.name)


def companion_files(job: Job, model: Any) -> dict[str, bytes]:
    """The same files by name, for a checkpoint to carry, so that its export can be prompted too."""
    with tempfile.TemporaryDirectory() as name:
        save_companions(job, model.generation_config, folder := Path(name))
        files = [file for file in folder.rglob("*") if file.is_file()]
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
