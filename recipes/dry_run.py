"""`dry_run=true`: the plan for `nproc` ranks, from one process that loads no weights."""

from precisionwrap.describe import preview
from recipes.adapters import add_adapters
from recipes.config import Config
from recipes.models import build_empty, describe_model


def dry_run(config: Config) -> str:
    model = build_empty(config.model, describe_model(config.model, offline=True))
    if config.lora is not None:
        model = add_adapters(model, config.lora, config.seed)
    plan = preview(model, config.policy, config.backend, config.nproc, config.nproc // config.replicas)
    return (
        f"{plan}\nThat leaves out activations and gathered units. "
        f"A step takes {config.global_batch:,} rows of up to {config.max_seq_len:,} tokens."
    )
