"""What is known of diffusers' models."""

import json
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
ADAPTER_FILE = "pytorch_lora_weights.safetensors"
LARGEST_FILE = 10 * 10**9  # bytes

T = TypeVar("T")


def blocks_used_from_outside(model: nn.Module) -> set[nn.Module]:
    """Blocks with a part that the model calls directly, and not through the block's forward.

    A DiT embeds the timestep for its last layer with `transformer_blocks[0].norm1.emb`.
    """
    found = set()
    for module in model.modules():
        blocks = getattr(module, "transformer_blocks", None)
        if isinstance(blocks, nn.ModuleList) and len(blocks) and hasattr(module, "proj_out_1"):
            found.add(blocks[0])
    return found


def is_its_model(module: nn.Module) -> bool:
    library = sys.modules.get("diffusers.models.modeling_utils")
    return library is not None and isinstance(module, library.ModelMixin) and hasattr(module, "save_config")


def holds_adapters(model: nn.Module) -> bool:
    """Whether it is one of its models after `add_adapter` or `load_lora_adapter`, and still has those layers."""
    was_adapted = is_its_model(model) and getattr(model, "_hf_peft_config_loaded", False)
    return bool(was_adapted and _adapted_layers(model))


def active_adapter(model: Any) -> str:
    """The first of the active ones, or of all if none is active."""
    active = [name for layer in _adapted_layers(model) for name in layer.active_adapters]
    return next(name for name in [*active, *model.peft_config] if name in model.peft_config)


def _adapted_layers(model: nn.Module) -> list[Any]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


def adapter_metadata(config: Any) -> dict[str, str]:
    """What `save_lora_adapter` puts in the file's header. It writes no config file, so alpha is only here."""
    # Sets become sorted lists, so that every process writes the same bytes.
    return {"lora_adapter_metadata": json.dumps(config.to_dict(), indent=2, sort_keys=True, default=sorted)}


def protected_names(model: Any, names: list[str]) -> dict[torch.dtype, list[str]]:
    """For each 16-bit dtype, the tensors that `from_pretrained(torch_dtype=...)` would still hold in fp32."""
    asked = set(model._keep_in_fp32_modules or ())
    protected = [name for name in names if asked.intersection(name.split("."))]
    return {torch.bfloat16: protected, torch.float16: protected}


def with_current_names(model: Any, stored: Mapping[str, T]) -> dict[str, T]:
    """Older files, Stable Diffusion's autoencoder among them, have other names for attention's weights."""
    renamed = dict(stored)
    model._fix_state_dict_keys_on_load(renamed)
    return renamed
