"""Fine-tune every weight of a causal language model.

python -m recipes.full_finetune +policy=bf16_sr nproc=8 model.name=ORG/MODEL dataset.path=train.jsonl
"""

import precisionwrap as pw
from recipes.export.model import export_model
from recipes.export.sample import show_sample
from recipes.job import Job
from recipes.launch.command_line import launch
from recipes.loss.chunked import ChunkedLoss
from recipes.model.loading import load_model, prepare_blocks
from recipes.training.loop import Loop
from recipes.training.optimizers import build_optimizer


def finetune(job: Job) -> None:
    config = job.config

    # The model is still empty here, and each rank reads only its part of `weights`.
    model, weights = load_model(job)
    prepare_blocks(job, model)
    loss = ChunkedLoss(model)
    model = pw.wrap_model(model, config.policy, config.backend, mesh=job.mesh, weights=weights)

    # Wrapping may replace the parameters, so the optimizer comes after it.
    optimizer = pw.wrap_optimizer(build_optimizer(config.optimizer, model), model)
    Loop(job, model, loss, optimizer).run()

    export_model(job, model)
    show_sample(job, model)


def main() -> None:
    launch(finetune, "full_finetune")


if __name__ == "__main__":
    main()
