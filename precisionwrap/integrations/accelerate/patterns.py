"""One policy for several models, whose patterns each name a part of only some."""

import dataclasses
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from torch import nn

from precisionwrap.internals import modules
from precisionwrap.packed.choice import has_weights_to_pack
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.runtime.runtime import is_wrapped, runtime_of

_PEFT_PREFIX = "base_model.model."


def settings_for(
    model: nn.Module, models: Collection[nn.Module], policy: Policy, backend: BackendConfig
) -> tuple[Policy, BackendConfig]:
    """Without the settings that are for others of `models`. One that is for none stays, and is refused as ever."""

    def packs(each: nn.Module) -> bool:
        if is_wrapped(each):
            return bool(runtime_of(each).packed)
        return has_weights_to_pack(each, _with_own_patterns(each, models, policy, backend)[0])

    if policy.frozen_dtype and not packs(model) and any(map(packs, models)):
        policy = dataclasses.replace(policy, frozen_dtype=None)
    return _with_own_patterns(model, models, policy, backend)


def _with_own_patterns(
    model: nn.Module, models: Collection[nn.Module], policy: Policy, backend: BackendConfig
) -> tuple[Policy, BackendConfig]:
    def own(patterns: tuple[str, ...], names_in: Callable[[nn.Module], set[str]]) -> tuple[str, ...]:
        kept = []
        for pattern in patterns:
            matched = [each for each in models if any(fnmatchcase(name, pattern) for name in names_in(each))]
            if model in matched or not matched:
                kept.append(pattern)
        return tuple(kept)

    keep = policy.keep_fp32
    keep = dataclasses.replace(
        keep,
        names=own(keep.names, _names),
        classes=own(keep.classes, _class_names),
        outputs=own(keep.outputs, _names_with_and_without_adapters),
    )
    return (
        dataclasses.replace(policy, keep_fp32=keep, may_train=own(policy.may_train, _names)),
        dataclasses.replace(backend, units=own(backend.units, _names)),
    )


def _names(model: nn.Module) -> set[str]:
    of_modules = {name for name, _ in modules.named_modules(model) if name}
    return of_modules | {name for _, slots in modules.held(model) for name in slots}


def _names_with_and_without_adapters(model: nn.Module) -> set[str]:
    names = _names(model)
    return names | {name.removeprefix(_PEFT_PREFIX) for name in names}


def _class_names(model: nn.Module) -> set[str]:
    return {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
