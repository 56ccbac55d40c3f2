"""Which modules and parameters stay in fp32, and why."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from precisionwrap.base import modules, torch_private
from precisionwrap.policy import Policy

_NORM_NAME = re.compile(r"Norm(alization)?(\d+[dD]?|Gated)?$")


@dataclass
class Exclusions:
    """The reason for each kept module, and for each kept parameter by its `id`."""

    modules: dict[nn.Module, str] = field(default_factory=dict)
    params: dict[int, str] = field(default_factory=dict)

    def keep(self, module: nn.Module, reason: str) -> None:
        for inner in module.modules():
            self.modules.setdefault(inner, reason)
        for param in module.parameters():
            self.params.setdefault(id(param), reason)


def is_norm(module: nn.Module) -> bool:
    # Many classes named like a norm hold a Linear or a Conv, so a custom one must be a leaf.
    return isinstance(module, torch_private.NORM_BASES) or (
        modules.is_leaf(module) and any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    )


def find_exclusions(model: nn.Module, policy: Policy) -> Exclusions:
    named = list(modules.named_modules(model))
    params = modules.held(model)
    by_name = {name: param for param, slots in params for name in slots}
    kept = Exclusions()

    if policy.keep_fp32.norms:
        for _, module in named:
            if is_norm(module):
                kept.keep(module, "norm layer")
    classes = {module: {cls.__name__ for cls in type(module).__mro__} for _, module in named}
    for wanted in policy.keep_fp32.classes:
        found = modules.matching("keep_fp32.classes", wanted, set().union(*classes.values()), model)
        for module in classes:
            if classes[module] & found:
                kept.keep(module, f"keep_fp32.classes: {wanted}")

    names = [name for name, _ in named] + list(by_name)
    selections = [
        (modules.matching("keep_fp32.names", glob, names, model), f"keep_fp32.names: {glob}")
        for glob in policy.keep_fp32.names
    ]
    for request in _requests(model, policy.compute_dtype):
        selections.append(({n for n in names if f".{request}." in f".{n}."}, f"the model asks: {request}"))
    for selected, reason in selections:
        for name, module in named:
            if name in selected:
                kept.keep(module, reason)
        for name in selected & by_name.keys():
            kept.params.setdefault(id(by_name[name]), reason)

    # A leaf computes in one dtype, so a kept weight takes along its bias, and any leaf tied to it.
    leaves = [
        (param, module)
        for param, slots in params
        for module, _ in slots.values()
        if modules.is_leaf(module) and modules.is_callable(module)
    ]
    while todo := [
        (p, module) for p, module in leaves if id(p) in kept.params and module not in kept.modules
    ]:
        for param, module in todo:
            kept.keep(module, kept.params[id(param)])
    return kept


def _requests(model: nn.Module, compute_dtype: torch.dtype) -> Iterator[str]:
    """What Hugging Face models ask to keep: one list is meant for fp16, the other for both 16-bit types."""
    lists = {
        torch.float16: ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"),
        torch.bfloat16: ("_keep_in_fp32_modules_strict",),
    }.get(compute_dtype, ())
    yield from sorted(
        {name for m in model.modules() for key in lists for name in getattr(m, key, None) or ()}
    )
