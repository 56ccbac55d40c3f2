"""The parameters that `may_train` names: frozen now, but planned for as trainable."""

from fnmatch import fnmatchcase

from torch import Tensor, nn

from precisionwrap.internals import modules
from precisionwrap.plan.quantised import is_quantised, is_scale
from precisionwrap.policy import Policy


def find_may_train(model: nn.Module, policy: Policy) -> set[int]:
    """The `id` of each parameter that a pattern names, or that is in a module that one names."""
    if not policy.may_train:
        return set()
    members: dict[str, list[Tensor]] = {
        name: list(module.parameters()) for name, module in modules.named_modules(model)
    }
    quantised = set()
    for param, slots in modules.held(model):
        members.update({name: [param] for name in slots})
        if is_quantised(param) or is_scale(param, *next(iter(slots.values()))):
            quantised.add(id(param))
    named = {
        name for glob in policy.may_train for name in modules.matching("may_train", glob, members, model)
    }
    return {id(param) for name in named for param in members[name]} - quantised


def entries_for(names: list[str], frozen: list[str]) -> list[str]:
    """A few patterns for `may_train` that cover `names`, and none of the parameters that stay `frozen`."""
    entries = []
    for name in names:
        parts = name.split(".")
        outermost_first = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
        entry = next(
            path for path in outermost_first if not any(other.startswith(f"{path}.") for other in frozen)
        )
        starred = modules.starred(entry)
        is_too_wide = any(
            fnmatchcase(other, starred) or fnmatchcase(other, f"{starred}.*") for other in frozen
        )
        entries.append(entry if is_too_wide else starred)
    return list(dict.fromkeys(entries))
