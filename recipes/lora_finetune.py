"""Fine-tune low-rank adapters on a frozen causal language model.

python -m recipes.lora_finetune nproc=8 model.name=ORG/MODEL dataset.path=train.jsonl lora.merge=true
"""

import precisionwrap as pw
from recipes.export.merge import export_merged, require_mergeable
from recipes.export.model import export_model
from recipes.export.sample import show_sample
from recipes.job import Job
from recipes.launch.command_line import launch
from recipes.loss.chunked import ChunkedLoss
from recipes.model.adapters import add_adapters, locate_base, needs_base_weights
from recipes.model.loading import load_model, prepare_blocks
from recipes.training.loop import Loop
from recipes.training.optimizers import build_optimizer


def finetune(job: Job) -> None:
    config = job.config
    assert config.lora is not None

    base, weights = load_model(job, whole=needs_base_weights(config.lora))
    locate_base(job, base)
    # Adapters come before wrapping: a frozen bf16 weight then stays bf16, with no fp32 master.
    with job.world.together():
        model = add_adapters(base, config)
        if config.lora.merge and job.world.rank == 0:
            require_mergeable(base)
    prepare_blocks(job, base)
    loss = ChunkedLoss(base)
    model = pw.wrap_model(model, config.policy, config.backend, mesh=job.mesh, weights=weights)

    optimizer = pw.wrap_optimizer(build_optimizer(config.optimizer, model), model)
    Loop(job, model, loss, optimizer).run()

    export_model(job, model)
    show_sample(job, model)
    if config.lora.merge:
        export_merged(job, model)


def main() -> None:
    launch(finetune, "lora_finetune")


if __name__ == "__main__":
    main()
