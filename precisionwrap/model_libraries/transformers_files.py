"""What is known of the files that transformers' `save_pretrained` writes and its `from_pretrained` reads."""

import copy
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.model_libraries import peft

WEIGHTS_FILE = "model.safetensors"
LARGEST_FILE = 50 * 10**9  # bytes


def is_its_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def has_its_config(module: nn.Module) -> bool:
    """True too of other libraries' wrappers around its models, which are saved in the same way."""
    return hasattr(module, "save_pretrained") and hasattr(getattr(module, "config", None), "save_pretrained")


def outermost_models(module: nn.Module) -> list[nn.Module]:
    if is_its_model(module):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def saved_tensors(model: Any, state: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """By file and key, what `save_pretrained` makes of a state dict: published names, and experts apart."""
    from transformers.core_model_loading import revert_weight_conversion

    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    tied_to = getattr(model, "all_tied_weights_keys", None) or {}  # from_pretrained ties these again
    state = {
        name: tensor
        for name, tensor in state.items()
        if name not in ignored and (name not in tied_to or state.get(tied_to[name]) is not tensor)
    }
    return {WEIGHTS_FILE: revert_weight_conversion(model, state) if is_its_model(model) else state}


def save_configs(model: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    if not peft.holds_adapters(model):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        if is_its_model(model) and model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        save_generation_config(model.generation_config, folder)


def save_generation_config(config: Any, folder: Path) -> None:
    """Its own `save_pretrained` refuses harmless settings, such as a temperature without sampling."""
    config.to_json_file(folder / "generation_config.json", use_diff=True, keys_to_pop=["compile_config"])


def with_dtype(config: str, dtype: str) -> str:
    """The text of a config.json, set to this dtype. `from_pretrained` casts the weights to it."""

    def set_in_part(part: dict[str, Any]) -> dict[str, Any]:
        return {**part, "dtype": dtype} if "model_type" in part and "dtype" in part else part

    values = json.loads(config, object_hook=set_in_part)
    return json.dumps({**values, "dtype": dtype}, indent=2, sort_keys=True) + "\n"


def protected_names(model: Any, names: list[str]) -> dict[torch.dtype, list[str]]:
    """For each 16-bit dtype, the tensors that `from_pretrained(dtype=...)` would still hold in fp32."""
    from transformers.core_model_loading import build_glob_alternation

    if not is_its_model(model):
        return {}
    built_wide = _built_in_fp32(model)
    protected = {}
    for dtype in (torch.bfloat16, torch.float16):
        globs = list(model._get_dtype_plan(dtype))
        asked = set(filter(build_glob_alternation(globs)[0].search, names)) if globs else set()
        protected[dtype] = [name for name in names if name in asked or name in built_wide]
    return protected


def _built_in_fp32(model: Any) -> set[str]:
    """The tensors that the model's constructor makes in fp32 whatever the dtype, such as a router's bias."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            narrow = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
    except Exception:  # A config is not enough to build a class whose constructor takes more.
        return set()
    return {name for name, tensor in narrow.state_dict().items() if tensor.dtype == torch.float32}


def loaded_tensors(
    model: Any, stored: Mapping[str, Tensor], own: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], set[str]]:
    """What `from_pretrained` makes of a file's tensors, under the names of the model's `own`, and the keys used.

    A tensor whose conversion fails is left out. Like `from_pretrained`, this notes on the model which conversions
    the files needed, so that saving undoes just those.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import (
        WeightConverter,
        WeightRenaming,
        dot_natural_key,
        rename_source_key,
    )

    conversions = get_model_conversion_mapping(model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    converter_for = {pattern: entry for entry in converters for pattern in entry.source_patterns}

    loaded: dict[str, Tensor] = {}
    used: set[str] = set()
    gathering: dict[str, Any] = {}  # for each name, a converter that collects its keys
    for key in sorted(stored, key=dot_natural_key):  # Experts are joined in the order of their numbers.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name not in own:
            continue
        used.add(key)
        if pattern is None:
            loaded.setdefault(name, stored[key])
            continue
        if name not in gathering:
            gathering[name] = copy.deepcopy(converter_for[pattern])
        gathering[name].add_tensor(name, key, pattern, stored[key])

    # Converters look up shapes by name, and adapters may have changed the model's names.
    shapes = SimpleNamespace(get_parameter=own.__getitem__)
    for name, converter in gathering.items():
        try:
            results = converter.convert(name, model=shapes, config=model.config)
        except Exception:
            continue
        loaded.update({key: value[0] if isinstance(value, list) else value for key, value in results.items()})
    if loaded:
        model._weight_conversions = [entry for entry in conversions if entry.was_used()]
    return loaded, used
