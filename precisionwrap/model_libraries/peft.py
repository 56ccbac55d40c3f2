"""What is known of peft's adapters."""

import contextlib
import copy
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from precisionwrap.model_libraries import diffusers

WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"
PROMPT_ENCODER = "prompt_encoder."  # how the names of its tensors start

# What peft inserts into the name of a weight that it wraps.
_INSERTED = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def name_in_base_model(name: str) -> str:
    """A tensor's name without the parts that an adapter has put into the middle of it."""
    return _INSERTED.sub("", name)


def is_its_model(module: nn.Module) -> bool:
    library = sys.modules.get("peft.peft_model")
    return library is not None and isinstance(module, library.PeftModel)


def holds_adapters(model: nn.Module) -> bool:
    """Whether it is saved as adapters: a `PeftModel`, or a model of transformers or diffusers after `add_adapter`."""
    from_transformers = getattr(model, "_hf_peft_config_loaded", False) and hasattr(model, "can_generate")
    return is_its_model(model) or from_transformers or diffusers.holds_adapters(model)


def activates_by_position(model: nn.Module) -> bool:
    """Whether it has an activated LoRA, which acts only on the tokens from its invocation onwards."""
    for module in model.modules():
        configs = vars(module).get("peft_config", {})
        if any(getattr(config, "alora_invocation_tokens", None) for config in configs.values()):
            return True
    return False


def adapter_parts(layer: nn.Module) -> list[nn.Module]:
    """The modules that hold an adapted layer's adapters, active or not. Any other layer has none."""
    names = (*getattr(type(layer), "adapter_layer_names", ()), *getattr(type(layer), "other_param_names", ()))
    return [child for name, child in layer.named_children() if name in names and name != "original_module"]


def saved_tensors(model: Any, state: dict[str, Tensor], trainable: set[str]) -> dict[str, dict[str, Tensor]]:
    """By file and key, what `save_pretrained` makes of a state dict, and any weight unfrozen by hand.

    For a model of diffusers, `save_lora_adapter` takes the place of `save_pretrained`.

    peft would drop such a weight, though it loads one that it finds. This changes the model's `peft_config`, so
    give it a copy of the model that serves for nothing else.
    """
    from peft import get_peft_model_state_dict

    # peft compares the vocabulary with the base's. Left to itself, it would ask the hub at every save.
    model.peft_config = copy.deepcopy(model.peft_config)
    for config in model.peft_config.values():
        config.base_model_name_or_path = _local_folder(config.base_model_name_or_path)

    file, prefix = WEIGHTS_FILE, "" if is_its_model(model) else "base_model.model."
    if diffusers.is_its_model(model):
        file, prefix = diffusers.ADAPTER_FILE, ""
    files = {}
    for folder, adapter in _folders(model).items():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting `save_embedding_layers`")
            tensors = get_peft_model_state_dict(model, state, adapter)
        unfrozen = {name: state[name] for name in state if name in trainable and _is_of_base(model, name)}
        files[folder + file] = {prefix + key: tensor for key, tensor in (unfrozen | tensors).items()}
    return files


def saved_metadata(model: Any) -> dict[str, dict[str, str]]:
    """By file, what its header holds. Only diffusers keeps an adapter's config there."""
    if not diffusers.is_its_model(model):
        return {}
    return {
        folder + diffusers.ADAPTER_FILE: diffusers.adapter_metadata(model.peft_config[adapter])
        for folder, adapter in _folders(model).items()
    }


def save_configs(model: Any, root: Path) -> None:
    if diffusers.is_its_model(model):  # See `saved_metadata`.
        return
    for folder, adapter in _folders(model).items():
        config, auto_mapping = copy.deepcopy(model.peft_config[adapter]), None
        if is_its_model(model):
            base = model.get_base_model()
            config.inference_mode = True
            if config.base_model_name_or_path is None:
                config.base_model_name_or_path = vars(base).get("name_or_path") or None
            if config.task_type is None:  # AutoPeftModel then needs to be told the base's class.
                auto_mapping = {
                    "base_model_class": type(base).__name__,
                    "parent_library": type(base).__module__,
                }
        if config.peft_type == "ADALORA" and config.rank_pattern:
            config.rank_pattern = {k.replace(f".{adapter}", ""): v for k, v in config.rank_pattern.items()}
        config.save_pretrained(str(root / folder), auto_mapping_dict=auto_mapping)


def _folders(model: Any) -> dict[str, str]:
    """The adapter that goes in each folder. The top one has the adapter "default", or else the active one."""
    if diffusers.is_its_model(model):
        active = diffusers.active_adapter(model)
    elif not is_its_model(model):
        return {"": model.active_adapters()[0]}
    elif model.active_peft_config.peft_type == "ADAPTION_PROMPT":
        return {"": model.active_adapter}  # Its inactive adapters are outside the model.
    else:
        active = model.active_adapter
    top = "default" if "default" in model.peft_config else active
    return {"": top} | {f"{name}/": name for name in model.peft_config if name != "default"}


def _is_of_base(model: Any, name: str) -> bool:
    parts = name.split(".")
    return not any(part in model.peft_config or part.startswith("internal_xlora") for part in parts)


def _local_folder(name: str | None) -> str | None:
    """Where this machine has the base model's config.json, if anywhere."""
    import huggingface_hub

    if not name:
        return None
    if Path(name, "config.json").is_file():
        return name
    with contextlib.suppress(ValueError):  # It is no name on the hub.
        if isinstance(file := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            return str(Path(file).parent)
    return None


def names_by_key(model: Any, state: dict[str, Tensor]) -> dict[str, str]:
    """For each key of the active adapter's file that holds a tensor of `state` as it is, that tensor's name."""
    from peft import get_peft_model_state_dict

    names = {id(tensor): name for name, tensor in state.items()}
    saved = get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    return {key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}
