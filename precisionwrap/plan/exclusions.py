"""Which modules and parameters stay in fp32, and why."""

import re
from dataclasses import dataclass, field

from torch import Tensor, nn

from precisionwrap.internals import modules, torch_private
from precisionwrap.model_libraries import transformers
from precisionwrap.policy import Policy

_NORM_NAME = re.compile(r"Norm(alization)?(\d+[dD]?|Gated)?$")
_ASKED = "the model asks"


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

    def casts_for_itself(self, module: nn.Module) -> bool:
        """Whether this is the model's own code, kept because the model asks. It is written to meet 16-bit
        inputs with fp32 weights, and often returns the dtype that it was given, so it must be given theirs."""
        is_torchs = type(module).forward.__module__.startswith("torch.nn.")
        return self.modules.get(module, "").startswith(_ASKED) and not is_torchs and not is_norm(module)


def is_norm(module: nn.Module) -> bool:
    # Many classes named like a norm hold a Linear or a Conv, so a custom one must be a leaf.
    return isinstance(module, torch_private.NORM_BASES) or (
        modules.is_leaf(module) and any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    )


def find_exclusions(model: nn.Module, policy: Policy) -> Exclusions:
    """The first reason that applies to a module is the one that `describe` shows."""
    kept = Exclusions()
    if policy.keep_fp32.norms:
        for module in filter(is_norm, model.modules()):
            kept.keep(module, "norm layer")
    for class_name in policy.keep_fp32.classes:
        for module in _instances(model, class_name):
            kept.keep(module, f"keep_fp32.classes: {class_name}")

    named = _by_name(model)
    for glob in policy.keep_fp32.names:
        selected = modules.matching("keep_fp32.names", glob, named, model)
        _keep_named(kept, named, selected, f"keep_fp32.names: {glob}")
    for request in transformers.names_to_keep(model, policy.compute_dtype):
        selected = {name for name in named if f".{request}." in f".{name}."}
        _keep_named(kept, named, selected, f"{_ASKED}: {request}")

    _keep_whole_leaves(kept, model)
    return kept


def _instances(model: nn.Module, class_name: str) -> list[nn.Module]:
    """The modules that have a class of this name, which may be a glob, among their bases."""
    bases = {module: {cls.__name__ for cls in type(module).__mro__} for module in model.modules()}
    found = modules.matching("keep_fp32.classes", class_name, set().union(*bases.values()), model)
    return [module for module in bases if bases[module] & found]


def _by_name(model: nn.Module) -> dict[str, nn.Module | Tensor]:
    """Every module and parameter under each of its names. Of a wrapper and its module, the wrapper."""
    named: dict[str, nn.Module | Tensor] = {}
    for name, module in modules.named_modules(model):
        named.setdefault(name, module)
    for param, slots in modules.held(model):
        named.update(dict.fromkeys(slots, param))
    return named


def _keep_named(
    kept: Exclusions, named: dict[str, nn.Module | Tensor], selected: set[str], reason: str
) -> None:
    for name, member in named.items():
        if name not in selected:
            continue
        if isinstance(member, nn.Module):
            kept.keep(member, reason)
        else:
            kept.params.setdefault(id(member), reason)


def _keep_whole_leaves(kept: Exclusions, model: nn.Module) -> None:
    """A leaf computes in one dtype, so a kept weight takes along its bias, and any leaf tied to it."""
    leaves = [
        (param, module)
        for param, slots in modules.held(model)
        for module, _ in slots.values()
        if modules.is_leaf(module) and modules.is_callable(module)
    ]
    while partly_kept := [
        (p, leaf) for p, leaf in leaves if id(p) in kept.params and leaf not in kept.modules
    ]:
        for param, leaf in partly_kept:
            kept.keep(leaf, kept.params[id(param)])
