"""What of a LightningModule is wrapped.

With automatic optimization it is the whole module, and each step runs under the policy. With manual
optimization a step calls backward and the optimizers itself, which cannot happen inside a forward. So there
each submodule is wrapped on its own, and the step stays outside.
"""

import dataclasses
import glob
from collections.abc import Container, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from precisionwrap.errors import PolicyError, some
from precisionwrap.integrations.lightning import finetuning
from precisionwrap.integrations.session import Session
from precisionwrap.internals import modules, torch_private
from precisionwrap.packed.choice import has_weights_to_pack
from precisionwrap.plan.outputs import ITSELF, find_outputs
from precisionwrap.plan.plan import make_plan
from precisionwrap.policy import BackendConfig, Policy
from precisionwrap.runtime.casting import cast_floats

STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def wrap_parts(session: Session, module: Any, optimizers: list[Optimizer]) -> None:
    policy, backend = finetuning.policy_for(session.policy, module, module.trainer.callbacks), session.backend
    if module.automatic_optimization:
        session.wrap_model(module, optimizers=optimizers, settings=(policy, backend), methods=STEPS)
        return
    make_plan(module, policy, backend)  # refuses a pattern that matches nothing in the whole module
    parts = {name: part for name, part in _submodules(module) if modules.size(part)}
    _require_one_part_for_each_weight(module, parts)
    outputs = find_outputs(module, policy)
    settings = {name: _settings_for(name, part, policy, backend, outputs) for name, part in parts.items()}
    packing = [
        name for name in parts if policy.frozen_dtype and has_weights_to_pack(parts[name], settings[name][0])
    ]
    for name, (own_policy, own_backend) in settings.items():
        if packing and name not in packing:  # If no part has anything to pack, that is refused as ever.
            own_policy = dataclasses.replace(own_policy, frozen_dtype=None)
        session.wrap_model(parts[name], f"{name}.", optimizers=optimizers, settings=(own_policy, own_backend))


def _submodules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that can be called, so not a ModuleList but its members."""
    for name, child in module.named_children():
        if modules.is_callable(child):
            yield prefix + name, child
        else:
            yield from _submodules(child, f"{prefix}{name}.")


def _require_one_part_for_each_weight(module: nn.Module, parts: dict[str, nn.Module]) -> None:
    for _, slots in modules.held(module):
        owners = {name for name in parts for slot in slots if slot.startswith(f"{name}.")}
        if len(owners) != 1:
            raise PolicyError(
                f"With manual optimization each submodule is wrapped on its own, but {some(slots)} belongs to "
                f"{'several' if owners else 'none'}. Move it into one submodule, and use it in that one's forward."
            )


def _settings_for(
    prefix: str, part: nn.Module, policy: Policy, backend: BackendConfig, outputs: Container[nn.Module]
) -> tuple[Policy, BackendConfig]:
    """The user's patterns speak of the whole module. These say the same of one part."""
    inside = [name for name, _ in modules.named_modules(part) if name]
    inside += [name for _, slots in modules.held(part) for name in slots]

    def selected(patterns: tuple[str, ...]) -> list[str]:
        return [
            glob.escape(name) for name in inside if any(fnmatchcase(f"{prefix}.{name}", p) for p in patterns)
        ]

    keep = policy.keep_fp32
    present = {cls.__name__ for member in part.modules() for cls in type(member).__mro__}
    keep = dataclasses.replace(
        keep,
        names=("*",)
        if any(fnmatchcase(prefix, name) for name in keep.names)
        else tuple(selected(keep.names)),
        classes=tuple(name for name in keep.classes if any(fnmatchcase(other, name) for other in present)),
        outputs=tuple(
            glob.escape(name) or ITSELF for name, member in modules.named_modules(part) if member in outputs
        ),
    )
    units = [
        name
        for name in selected(backend.units)
        if name in map(glob.escape, dict(modules.named_modules(part)))
    ]
    is_named = any(fnmatchcase(prefix, pattern) for pattern in policy.may_train)
    may_train = ("*",) if is_named else tuple(selected(policy.may_train))
    return dataclasses.replace(policy, keep_fp32=keep, may_train=may_train), dataclasses.replace(
        backend, units=tuple(units)
    )


class StepOutputs:
    """Casts to `output_dtype` what a step gets from the module or a submodule, so that its loss is computed
    in that dtype, as in a plain loop. What those call in turn is left alone."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._depth: int | None = None  # of calls inside the running step
        self._called_by_step: dict[nn.Module, bool] = {}
        for member in (module, *(part for _, part in _submodules(module))):
            member.register_forward_pre_hook(self._enter)
            member.register_forward_hook(self._leave, always_call=True)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._depth = 0
        try:
            yield
        finally:
            self._depth = None

    def _enter(self, member: nn.Module, args: Any) -> None:
        if self._depth is not None:
            self._called_by_step[member] = self._depth == 0
            self._depth += 1

    def _leave(self, member: nn.Module, args: Any, output: Any) -> Any:
        if self._depth is not None:
            self._depth -= 1
        elif not torch_private.in_backward():  # a recomputation gives what the first call gave
            return output
        return cast_floats(output, self._dtype) if self._called_by_step.get(member) else output
