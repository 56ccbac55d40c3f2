"""What is known of transformers' models."""

from typing import Any

import torch
from torch import nn

# Class attributes that name the modules to keep in fp32: one is meant for fp16, the other for both 16-bit types.
_KEEP_LISTS = {
    torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
    torch.bfloat16: ("_keep_in_fp32_modules_strict",),
}


def names_to_keep(model: nn.Module, compute_dtype: torch.dtype) -> list[str]:
    """The modules and parameters that the model, or a model inside it, asks to keep in fp32."""
    names: set[str] = set()
    for module in model.modules():
        for attribute in _KEEP_LISTS.get(compute_dtype, ()):
            names.update(getattr(module, attribute, None) or ())
    return sorted(names)


def output_head(model: Any) -> nn.Module | None:
    """The layer that gives the logits, if the model names one."""
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def is_adafactor(optimizer: object) -> bool:
    """Whether it is transformers' own Adafactor, which Trainer builds for `optim="adafactor"`."""
    return (type(optimizer).__module__, type(optimizer).__name__) == (
        "transformers.optimization",
        "Adafactor",
    )


def non_text_towers(model: nn.Module) -> set[nn.Module]:
    """The image and audio encoders of a multimodal model, which a batch of text alone does not call.

    Such a model's config holds a config for each tower, and a tower is a model built from one of those.
    """
    parts: set[type] = set()
    text: set[type] = set()
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if getattr(config, "sub_configs", None):
            parts.update(type(getattr(config, name, None)) for name in config.sub_configs)
            text.add(type(config.get_text_config()))
            if getattr(config, "is_encoder_decoder", False):
                text.add(type(config.get_text_config(encoder=True)))
    # A part may be multimodal itself, and then holds the text model.
    towers = {cls for cls in parts - text if not _holds_text(cls)} - {type(None)}
    return {module for module in model.modules() if type(getattr(module, "config", None)) in towers}


def _holds_text(config_class: type) -> bool:
    return "text_config" in getattr(config_class, "sub_configs", ())
