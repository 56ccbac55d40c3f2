"""What modules keep beside their weights and buffers, through `get_extra_state`."""

from typing import Any

from torch import nn

from precisionwrap.internals import modules, torch_private


def collect(model: nn.Module) -> dict[str, Any]:
    """By the keys that a state dict would give them."""
    return {key: module.get_extra_state() for key, module in _holders(model, "get_extra_state").items()}


def restore(model: nn.Module, saved: dict[str, Any]) -> None:
    for key, module in _holders(model, "set_extra_state").items():
        if key in saved:
            module.set_extra_state(saved[key])


def _holders(model: nn.Module, method: str) -> dict[str, nn.Module]:
    return {
        f"{name}.{torch_private.EXTRA_STATE}" if name else torch_private.EXTRA_STATE: module
        for name, module in modules.named_modules(model)
        if getattr(type(module), method) is not getattr(nn.Module, method)
    }
