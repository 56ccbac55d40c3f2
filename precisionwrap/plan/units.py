"""Which modules are gathered and sharded on their own."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from precisionwrap.errors import PolicyError
from precisionwrap.internals import modules
from precisionwrap.model_libraries import diffusers, transformers
from precisionwrap.plan.exclusions import Exclusions, is_norm
from precisionwrap.policy import BackendConfig

# Below this many elements, a leaf's own collectives cost more than sharding it saves.
LARGE = 1 << 18


def find_units(
    model: nn.Module, config: BackendConfig, kept: Exclusions, runs_only_own_code: bool
) -> dict[nn.Module, str]:
    """Each unit but the root, with its name. A unit comes before the units that contain it."""
    paths: dict[nn.Module, list[str]] = {}
    outermost: dict[str, nn.Module] = {}
    for name, module in modules.named_modules(model):
        if outermost.setdefault(name, module) is module:
            paths.setdefault(module, []).append(name)
    ties = [list(slots) for _, slots in modules.held(model) if len(slots) > 1]

    def obstacle(module: nn.Module) -> str | None:
        if not modules.is_callable(module):
            return "it is a container, which is never called. Name the modules in it"
        inside = tuple(f"{path}." for path in paths[module])
        for names in ties:
            outside = [name for name in names if not name.startswith(inside)]
            if 0 < len(outside) < len(names):
                return (
                    f"it shares a weight with {outside[0]}, and the two must stay in one unit. Leave it out"
                )
        return None

    found = set(repeated_blocks(model, config.unused_params))
    if not config.unused_params:  # some ranks might not call it
        found.update(m for m in kept.modules if modules.is_leaf(m) and modules.size(m) >= LARGE)
        if runs_only_own_code:
            # In the root, an untied embedding and head would both stay gathered from forward to the end of backward.
            found.update(
                m for m in transformers.embeddings_used_only_by_calling(model) if modules.size(m) >= LARGE
            )
    found -= _not_called_as_units(model, config)
    units = {m for m in found if m in paths and m is not model and obstacle(m) is None}
    for glob in config.units:
        for name in sorted(modules.matching("backend.units", glob, outermost, model)):
            if problem := obstacle(outermost[name]):
                raise PolicyError(f'backend.units has "{glob}", but {name} cannot be a unit: {problem}.')
            units.add(outermost[name])
    ordered = sorted((m for m in paths if m in units), key=lambda m: -paths[m][0].count("."))
    return {module: paths[module][0] for module in ordered}


def _not_called_as_units(model: nn.Module, config: BackendConfig) -> set[nn.Module]:
    """Modules that look like units, but that some rank may skip or reach into. They join the unit around them."""
    outermost = diffusers.blocks_used_from_outside(model)
    if config.unused_params:
        outermost |= transformers.non_text_towers(model)
    return {inner for module in outermost for inner in module.modules()}


def repeated_blocks(module: nn.Module, unused_params: bool = False) -> Iterator[nn.Module]:
    """The outermost members of module lists, and the repeated members of sequentials."""
    kinds = Counter(type(modules.unwrapped(child)) for child in module.children())
    for child in module.children():
        block = modules.unwrapped(child)
        listed = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential) and kinds[type(block)] > 1
        )
        if listed and _is_block(block, unused_params):
            yield child
        else:
            yield from repeated_blocks(child, unused_params)


def _is_block(module: nn.Module, unused_params: bool) -> bool:
    if not modules.is_callable(module):
        return False
    if modules.is_leaf(module):
        return not unused_params and modules.size(module) >= LARGE
    if unused_params:
        # Every rank must call every unit. Layers hold a norm; experts and heads, which ranks skip, do not.
        return any(is_norm(inner) for inner in module.modules())
    return modules.size(module) > 0
