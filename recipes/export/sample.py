"""A sample of what the trained model writes."""

from typing import Any

import torch

from recipes.job import Job
from recipes.model.loading import position_limit

_RAW_PROMPT_TOKENS = 32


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
            max_new_tokens=min(job.config.sample_tokens, position_limit(model.config) - start),
            do_sample=False,
            pad_token_id=job.data.pad_id,
            synced_gpus=job.world.size > 1,
        )
    asked, answer = (
        job.tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt[0], written[0, start:])
    )
    job.log.say(f"\nPrompt: {asked.strip()!r}\nSample: {answer.strip()!r}")
