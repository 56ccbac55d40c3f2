"""LoRA with peft: finding the base, and adding adapters to it."""

import os
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from precisionwrap.tools import closest, some
from recipes.config import PEFT_NAMES, Config, LoraConfig
from recipes.errors import RecipeError, explained
from recipes.job import Job
from recipes.model.lora_config import ALL_LINEAR, peft_config
from recipes.output.folder import is_filled, staged, write_config

# Fields that say only where adapters go and how large they are. With no others, the base can stay empty.
_ONLY_SHAPE_ADAPTERS = {
    *PEFT_NAMES.values(),
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
}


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
                job.tokenizer.save_pretrained(staging)


def needs_base_weights(config: LoraConfig) -> bool:
    """Whether the adapters may start from the base's values, as DoRA's magnitudes and `modules_to_save` do."""
    return config.adapter is not None or not config.options.keys() <= _ONLY_SHAPE_ADAPTERS


def add_adapters(base: Any, config: Config) -> Any:
    """A `PeftModel` around `base`, which is changed in place. Its adapters are new, or those of `lora.adapter`."""
    import peft
    from transformers.pytorch_utils import Conv1D

    assert config.lora is not None
    settings = peft_config(config.lora)
    settings.revision = config.model.revision
    if "fan_in_fan_out" not in config.lora.options:
        settings.fan_in_fan_out = any(isinstance(module, Conv1D) for module in base.modules())
    if config.lora.adapter is None:
        _require_matches("targets", settings.target_modules, base)
        _require_matches("modules_to_save", settings.modules_to_save, base)
    if settings.target_modules == ALL_LINEAR:
        settings.exclude_modules = _with_names(settings.exclude_modules, _odd_linears(base))

    torch.manual_seed(config.seed)
    way_out = "Name linear or embedding layers in lora.targets, and check the section's other fields."
    if config.lora.adapter is not None:
        way_out = f"Set model.name to the base of lora.adapter, which is {settings.base_model_name_or_path}."
    with explained("peft cannot add the adapters", way_out, ValueError, TypeError, NotImplementedError):
        model = peft.get_peft_model(base, settings)
    _refuse_odd_targets(base)

    if not needs_base_weights(config.lora):
        _draw_again(model, config.seed)
    elif config.lora.adapter is not None and not config.dry_run:
        _load_adapter(model, config.lora.adapter, way_out)
    return model


def _require_matches(key: str, wanted: Collection[str] | str | None, base: nn.Module) -> None:
    """peft passes over a name that matches nothing, as long as another one matches."""
    if wanted is None or isinstance(wanted, str):  # all-linear, or a regular expression
        return
    names = [name for name, _ in base.named_modules()]
    for target in sorted(wanted):
        if not any(f".{name}".endswith(f".{target}") for name in names):
            near = closest(target, (name.rpartition(".")[2] for name in names))
            raise RecipeError(f"lora.{key} has {target!r}, which names no module of the model.{near}")


def _odd_linears(base: nn.Module) -> list[str]:
    """Subclasses of `Linear` that LoRA cannot adapt: routers that also choose experts, and grouped projections."""
    is_odd: dict[type, bool] = {}
    names = []
    for name, module in base.named_modules():
        if isinstance(module, nn.Linear):
            if type(module) not in is_odd:
                is_odd[type(module)] = not _maps_like_a_linear(module)
            if is_odd[type(module)]:
                names.append(name)
    return names


@torch.no_grad()
def _maps_like_a_linear(layer: nn.Linear) -> bool:
    """Whether it turns `in_features` into `out_features` and gives nothing else, as an adapter beside it does."""
    is_quantised = type(layer.weight) is not nn.Parameter or layer.weight.itemsize == 1
    if type(layer).forward is nn.Linear.forward or is_quantised:
        return True
    # On zeros, since its own weights may not be loaded yet.
    zeros = {name: torch.zeros(param.shape) for name, param in layer.named_parameters()}
    try:
        output = torch.func.functional_call(layer, zeros, torch.zeros(1, 3, layer.in_features))
    except Exception:
        return False
    return isinstance(output, torch.Tensor) and output.shape == (1, 3, layer.out_features)


def _with_names(excluded: Collection[str] | str | None, names: list[str]) -> Collection[str] | str | None:
    """peft's `exclude_modules` is a collection of names, or one regular expression."""
    if not names:
        return excluded
    if isinstance(excluded, str):
        return "|".join([excluded, *map(re.escape, names)])
    return {*(excluded or ()), *names}


def _refuse_odd_targets(base: nn.Module) -> None:
    from peft.tuners import lora

    for name in _odd_linears(base):
        owner = name.removesuffix(".base_layer")
        if isinstance(base.get_submodule(owner), lora.Linear):
            raise RecipeError(
                f"lora.targets names {owner}, which does more than a linear layer does, so LoRA cannot adapt it. "
                "Leave it out, as all-linear does, or train it whole with +lora.modules_to_save."
            )


def _draw_again(model: Any, seed: int) -> None:
    """peft puts adapters where their layer is, which may be the meta device.

    Drawing them again, on every backend, also makes them the same on each.
    """
    from peft.tuners.lora import LoraLayer

    torch.manual_seed(seed)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for name in layer.adapter_layer_names:
                getattr(layer, name).to_empty(device="cpu").float()
            layer.reset_lora_parameters(model.active_adapter, True)


def _load_adapter(model: Any, name: str, way_out: str) -> None:
    import peft

    # `modules_to_save` are copies in the base's dtype, in which loading would round away what they have learnt.
    for param in model.parameters():
        if param.requires_grad:
            param.data = param.data.float()
    with explained(f"lora.adapter is {name!r}, which does not load into this model", way_out, Exception):
        report = peft.set_peft_model_state_dict(model, peft.load_peft_weights(name, device="cpu"))
    unfilled = [key for key in report.missing_keys if ".lora_" in key]
    if misfits := [*report.unexpected_keys, *unfilled]:
        raise RecipeError(f"lora.adapter is {name!r}, which does not fit at {some(misfits, 2)}. {way_out}")


def base_name(job: Job) -> str:
    name = job.config.model.name or str(job.folder.path / "base")
    return os.path.abspath(name) if os.path.isdir(name) else name
