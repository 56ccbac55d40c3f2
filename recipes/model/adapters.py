"""LoRA with peft: finding the base, and adding adapters to it."""

import os
from typing import Any

import torch

from precisionwrap.tools import closest
from recipes.config import LoraConfig
from recipes.errors import RecipeError, explained
from recipes.job import Job
from recipes.output.folder import is_filled, staged, write_config


def locate_base(job: Job, base: Any) -> None:
    """Adapters record their base's name, which must find it from any working directory."""
    base.name_or_path = base.config.name_or_path = base_name(job)
    folder = job.folder.path / "base"
    with job.world.together():
        # A random base exists nowhere else. One that checkpoints were trained on is never replaced.
        if (
            job.config.model.name is None
            and job.world.rank == 0
            and not (job.folder.starts and is_filled(folder))
        ):
            write_config(job.folder.path, job.config)  # which shows a later run that the folder is a run's
            with staged(folder) as staging:
                base.save_pretrained(staging)


def add_adapters(base: Any, config: LoraConfig, seed: int) -> Any:
    import peft
    from transformers.pytorch_utils import Conv1D

    everything = config.targets == ("all-linear",)
    names = [name for name, _ in base.named_modules()]
    for target in () if everything else config.targets:
        # peft passes over a name that matches nothing, as long as another one matches.
        if not any(f".{name}".endswith(f".{target}") for name in names):
            near = closest(target, (name.rpartition(".")[2] for name in names))
            raise RecipeError(f"lora.targets has {target!r}, which names no module of the model.{near}")
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules="all-linear" if everything else list(config.targets),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )
    with explained("peft refuses lora.targets", "Name linear or embedding layers.", ValueError):
        model = peft.get_peft_model(base, settings)

    # peft puts adapters where their layer is, which may be the meta device. Drawing them again, on every
    # backend, also makes them the same on each.
    torch.manual_seed(seed)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu").float()
            layer.reset_lora_parameters(model.active_adapter, True)
    return model


def base_name(job: Job) -> str:
    name = job.config.model.name or str(job.folder.path / "base")
    return os.path.abspath(name) if os.path.isdir(name) else name
