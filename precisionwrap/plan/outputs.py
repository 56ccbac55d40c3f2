"""The linear layers that `keep_fp32.outputs` names, which return their product unrounded."""

from torch import nn

from precisionwrap.errors import PolicyError, some
from precisionwrap.internals import modules
from precisionwrap.model_libraries import peft
from precisionwrap.plan.quantised import is_quantised
from precisionwrap.policy import Policy

ITSELF = "."  # names a model that is just one linear layer, as a part of a LightningModule may be
_PEFT_PREFIX = "base_model.model."


def find_outputs(model: nn.Module, policy: Policy) -> dict[nn.Module, str]:
    """Each layer, with the reason that `describe` shows."""
    if not policy.keep_fp32.outputs:
        return {}
    named = {name: modules.unwrapped(module) for name, module in modules.named_modules(model)}
    if peft.is_its_model(modules.unwrapped(model)):  # so that `lm_head` serves with adapters and without
        named |= {name.removeprefix(_PEFT_PREFIX): module for name, module in named.items()}
    if _is_linear(modules.unwrapped(model)):
        named[ITSELF] = modules.unwrapped(model)
    found: dict[nn.Module, str] = {}
    for glob in policy.keep_fp32.outputs:
        for name in sorted(modules.matching("keep_fp32.outputs", glob, named, model)):
            if problem := _obstacle(name, named):
                raise PolicyError(
                    f'keep_fp32.outputs has "{glob}", but {name} {problem}. '
                    "To store and compute a module wholly in fp32, put it in keep_fp32.names."
                )
            found.setdefault(named[name], f"keep_fp32.outputs: {glob}")
    return found


def _obstacle(name: str, named: dict[str, nn.Module]) -> str | None:
    module = named[name]
    if not _is_linear(module):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        inside = [other for other in named if other.startswith(f"{name}.") and _is_linear(named[other])]
        advice = f". Name those in it that give its result, from among {some(inside, 3)}" if inside else ""
        return f"is a {kind}, not a plain torch.nn.Linear{advice}"
    if getattr(module.forward, "__func__", None) is not nn.Linear.forward:
        return "has been given another forward by other code. Leave that out"
    if isinstance(named[name.rpartition(".")[0]], nn.MultiheadAttention):
        return "is never called: MultiheadAttention reads its weight"
    if any(map(is_quantised, module.parameters())):
        return "is quantised"
    return None


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
