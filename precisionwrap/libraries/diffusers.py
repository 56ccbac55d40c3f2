"""What is known of diffusers' models."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"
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
