"""From the `lora` section to peft's `LoraConfig`."""

import dataclasses
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from precisionwrap.tools import closest
from recipes.config import PEFT_NAMES, LoraConfig
from recipes.errors import RecipeError, explained
from recipes.model.hub import require_reachable

ALL_LINEAR = "all-linear"

# The others need a pass over calibration data, or change the base in a way that loading cannot repeat.
_INITS = (True, False, "gaussian", "orthogonal", "pissa", "olora", "mica", "nora")
_SET_BY_THE_RECIPE = ("task_type", "peft_type", "inference_mode", "base_model_name_or_path", "revision")


def peft_config(config: LoraConfig) -> Any:
    """That of the saved adapter, if there is one. It needs no model, so mistakes are found before one is loaded."""
    import peft

    if config.adapter is not None:
        return _saved_config(config.adapter)
    values = {theirs: getattr(config, ours) for ours, theirs in PEFT_NAMES.items()}
    values["target_modules"] = ALL_LINEAR if config.targets == (ALL_LINEAR,) else list(config.targets)
    for field, value in config.options.items():
        values[field] = _checked(field, value)
    with explained("peft refuses the lora section", "Check its fields.", Exception):
        return peft.LoraConfig(task_type="CAUSAL_LM", **values)


def _checked(field: str, value: object) -> object:
    """peft checks few types, and would take `use_dora=no` for true."""
    import peft

    fields = [each.name for each in dataclasses.fields(peft.LoraConfig) if each.init]
    if field not in fields:
        near = closest(field, [*fields, *LoraConfig.model_fields])
        raise RecipeError(f"lora.{field} is no field of peft's LoraConfig.{near} Leave it out.")
    if field in _SET_BY_THE_RECIPE:
        raise RecipeError(f"lora.{field} is set by the recipe. Leave it out.")
    if field == "init_lora_weights" and value not in _INITS:
        raise RecipeError(
            f"lora.init_lora_weights is {value!r}. Use one of {', '.join(map(str, _INITS)).lower()}, or make the "
            "adapter with peft, save it, and name it in lora.adapter."
        )
    if field.endswith("_config") or field == "use_bdlora":  # sections of their own, which peft builds
        return value
    try:
        return TypeAdapter(typing.get_type_hints(peft.LoraConfig)[field]).validate_python(value)
    except ValidationError as error:
        raise RecipeError(f"lora.{field} is {value!r}. {error.errors()[0]['msg']}.") from None


def _saved_config(name: str) -> Any:
    import peft

    setting, way_out = f"lora.adapter is {name!r}", "Name a run's model folder, or an adapter on the hub."
    is_path = Path(name).exists() or Path(name).is_absolute() or name.startswith(".") or name.count("/") != 1
    if is_path and not Path(name, "adapter_config.json").is_file():
        raise RecipeError(f"{setting}, which is no folder with an adapter_config.json. {way_out}")
    with explained(f"{setting}, which cannot be loaded", way_out, Exception):
        require_reachable(name, file="adapter_config.json")
        saved = peft.PeftConfig.from_pretrained(name)
    if not isinstance(saved, peft.LoraConfig):
        raise RecipeError(f"{setting}, which holds a {type(saved).__name__} and no LoRA. {way_out}")
    saved.inference_mode, saved.task_type = False, "CAUSAL_LM"
    return saved
