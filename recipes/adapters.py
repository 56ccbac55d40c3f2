"""LoRA with peft: adding adapters, and merging them into the base."""

import os
from typing import Any

import torch

from precisionwrap.errors import closest
from recipes.config import LoraConfig
from recipes.errors import RecipeError, explained
from recipes.folder import staged
from recipes.job import Job
from recipes.models import describe_model


def locate_base(job: Job, base: Any) -> None:
    """Adapters record their base's name, which must find it from any working directory."""
    base.name_or_path = base.config.name_or_path = _base_name(job)
    with job.world.together():
        if job.config.model.name is None and job.world.rank == 0:  # a random base exists nowhere else
            with staged(job.folder.path / "base") as folder:
                base.save_pretrained(folder)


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


def export_merged(job: Job) -> None:
    """Add the adapters to the base in fp32, and store that: in bf16, small updates would round away."""
    import peft
    from transformers import AutoModelForCausalLM

    # Last, and with no collective after it: the other ranks would time out waiting for a large model.
    if job.world.rank:
        return
    description = describe_model(job.config.model)
    base = AutoModelForCausalLM.from_pretrained(_base_name(job), config=description, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, job.folder.path / "model", torch_device="cpu")
    with staged(job.folder.path / "merged") as folder:
        model.merge_and_unload(safe_merge=True).save_pretrained(folder)
        job.tokenizer.save_pretrained(folder)
    job.log.say(f"The merged model is in {job.folder.path / 'merged'}")


def _base_name(job: Job) -> str:
    name = job.config.model.name or str(job.folder.path / "base")
    return os.path.abspath(name) if os.path.isdir(name) else name
