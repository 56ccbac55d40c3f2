"""What a finished run leaves: the model's folder, and a sample of what it writes."""

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import precisionwrap as pw
from precisionwrap.model_libraries.transformers_files import save_generation_config
from recipes.job import Job
from recipes.model.hub import processor_files
from recipes.model.loading import position_limit
from recipes.output.folder import staged

_RAW_PROMPT_TOKENS = 32


def export_model(job: Job, model: Any) -> None:
    """The weights and the tokenizer appear in output_dir/model together, or not at all."""
    path, world = job.folder.path / "model", job.world
    with ExitStack() as stack:
        with world.together():
            staging = stack.enter_context(staged(path)) if world.rank == 0 else path
        pw.export(model, world.from_rank_0(staging))
        with world.together():
            if world.rank == 0:
                save_companions(job, model.generation_config, staging)
                stack.close()
    job.log.say(f"The trained {'adapters are' if job.config.lora else 'model is'} in {path}")


def save_companions(job: Job, generation_config: Any, folder: Path) -> None:
    """What prompting the model needs: the tokenizer, the tokens to stop on, and any processor of images or audio."""
    job.tokenizer.save_pretrained(folder)
    save_generation_config(generation_config, folder)
    for file in processor_files(job.config.model.name, download=False):
        shutil.copyfile(file, folder / file.name)


def companion_files(job: Job, model: Any) -> dict[str, bytes]:
    """The same files by name, for a checkpoint to carry, so that its export can be prompted too."""
    with tempfile.TemporaryDirectory() as name:
        save_companions(job, model.generation_config, folder := Path(name))
        files = [file for file in folder.rglob("*") if file.is_file()]
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def show_sample(job: Job, model: Any) -> None:
    """Answer one held-out prompt greedily. All ranks take part, since each holds only shards."""
    if not job.config.sample_tokens or job.stop.compare(job.world):
        return
    tokens = (job.data.held_out or job.data.train)[0][0]
    start = int(tokens.is_target.argmax())
    if start == 1:  # raw text has no prompt, so its opening serves
        start = max(1, min(_RAW_PROMPT_TOKENS, len(tokens.ids) // 2))
    prompt = torch.tensor(tokens.ids[None, :start], dtype=torch.long, device=job.world.device)
    model.eval()
    with torch.compiler.set_stance("force_eager"):
        written = model.generate(
            input_ids=prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(job.config.sample_tokens, position_limit(model) - start),
            do_sample=False,
            pad_token_id=job.data.pad_id,
            synced_gpus=job.world.size > 1,
        )
    asked, answer = (
        job.tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt[0], written[0, start:])
    )
    job.log.say(f"\nPrompt: {asked.strip()!r}\nSample: {answer.strip()!r}")
