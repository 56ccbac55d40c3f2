"""What is known of transformers' models."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

from precisionwrap.internals import torch_private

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


def embeddings_used_only_by_calling(model: Any) -> list[nn.Module]:
    """The input embedding and the head, if it is sure that no code of the model reads their weights from outside.

    Some models do, and so do the fused losses that other libraries patch in.
    """
    if not hasattr(model, "get_input_embeddings") or non_text_towers(model):
        return []
    if any(map(_names_weight, _foreign_code(model))):
        return []
    head = output_head(model)
    if type(head) is not nn.Linear or not all(map(_never_reads_a_weight, _modules_around(model, head))):
        return []
    embedding = model.get_input_embeddings()
    if isinstance(embedding, nn.Embedding) and all(
        map(_never_reads_a_weight, _modules_around(model, embedding))
    ):
        return [embedding, head]
    return [head]


def _foreign_code(model: nn.Module) -> Iterator[CodeType]:
    """Of the hooks and forwards anywhere in the model that are not torch's, transformers' or peft's."""
    for module in model.modules():
        for function in (module.forward, *torch_private.forward_hooks(module)):
            function = inspect.unwrap(getattr(function, "func", function))
            is_known = getattr(function, "__module__", "").startswith(("torch.", "transformers.", "peft."))
            if not is_known and hasattr(function, "__code__"):
                yield function.__code__


def _modules_around(model: nn.Module, inner: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if module is not inner and inner in module.modules()]


def _never_reads_a_weight(module: nn.Module) -> bool:
    """Whether it runs only transformers' or peft's own code, and the model's part of that never says `.weight`."""
    kind = type(module)
    homes = (kind.__module__, kind.forward.__module__)
    if "forward" in vars(module) or not all(home.startswith(("transformers.", "peft.")) for home in homes):
        return False
    classes = [cls for cls in kind.__mro__ if cls.__module__.startswith("transformers.models.")]
    members = [member for cls in classes for name, member in vars(cls).items() if name != "_init_weights"]
    return not any(_names_weight(inspect.unwrap(m).__code__) for m in members if inspect.isfunction(m))


def _names_weight(code: CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return "weight" in code.co_names or any(map(_names_weight, inner))
