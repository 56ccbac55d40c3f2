"""Finding a live model's layout. The model's own library decides: its saving code runs on stand-ins that hold
no values, and the layout records what it made of them.

Most such code only rearranges tensors, and one run is enough. Where it computes, that run shows with which
tensors. Those are gathered whole for a second.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precisionwrap.errors import CheckpointError, some
from precisionwrap.exporting.layout import Layout, Library
from precisionwrap.exporting.skeleton import skeleton
from precisionwrap.exporting.sources import LiveSource, spec_of
from precisionwrap.internals import modules
from precisionwrap.internals.nested import map_arguments
from precisionwrap.model_libraries import diffusers, peft, transformers_files
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy.fields import dtype_name
from precisionwrap.ranks.group import Group
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.tracing import Tracer


@torch.no_grad()
def export_layout(runtime: Runtime, world: Group) -> Layout:
    """The layout of a live model. Collective: rank 0 works it out for all."""
    whole = _gather_on_rank_0(runtime, _prompt_encoder(runtime), world)
    layout, needed = _Outcome(None, [])
    with world.together(), _blaming_the_library():
        if world.rank == 0:
            layout, needed = _trace(runtime, whole)
    if needed := world.from_rank_0(needed):
        whole |= _gather_on_rank_0(runtime, needed, world)
        with world.together(), _blaming_the_library():
            if world.rank == 0:
                layout = _trace_with_values(runtime, whole)
                _protect_computed(layout, runtime, whole)
    layout = world.from_rank_0(layout)
    assert layout is not None
    return layout


class _Outcome(NamedTuple):
    """One or the other."""

    layout: Layout | None
    needed: list[str]  # the tensors for which stand-ins will not do


class _Survey(Tracer):
    """Notes the sources that the code computes with, and lets it go on with zeros to show the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.needed: set[str] = set()

    def compute(self, sources: list[str], func: Any, args: Any, kwargs: Any) -> Any:
        self.needed.update(sources)
        args, kwargs = map_arguments(
            lambda tensor: torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor, args, kwargs
        )
        return func(*args, **kwargs)


@contextmanager
def _blaming_the_library() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"The model cannot be exported, since its library fails to save it: {type(error).__name__}: {error}"
        ) from error


def _gather_on_rank_0(runtime: Runtime, names: list[str], world: Group) -> dict[str, Tensor]:
    source, whole = LiveSource(runtime, world), {}
    for name, spec in source.specs(names).items():
        values = source.read(name, 0, spec.shape.numel()).exact
        if world.rank == 0:
            whole[name] = values.view(spec.shape).to("cpu", copy=True)
    return whole


def _trace_with_values(runtime: Runtime, whole: dict[str, Tensor]) -> Layout:
    layout, needed = _trace(runtime, whole)
    if layout is None:
        raise RuntimeError(f"whether it computes with {some(needed)} depends on other tensors' values")
    return layout


def _prompt_encoder(runtime: Runtime) -> list[str]:
    """peft saves a prompt by running its encoder, which needs all of that on one device."""
    if not peft.is_its_model(modules.unwrapped(runtime.model)):
        return []
    return [plan.name for plan in runtime.plan.tensors if plan.name.startswith(peft.PROMPT_ENCODER)]


def _trace(runtime: Runtime, whole: dict[str, Tensor]) -> _Outcome:
    """Run the library's saving code on the tensors in `whole`, and on stand-ins for the others."""
    tracer, tensors = _Survey(), {}
    for plan in runtime.plan.tensors:
        if plan.name in whole:
            tensors[plan] = whole[plan.name]
        elif plan.saved_names:
            tensors[plan] = tracer.stand_in(plan.name, *spec_of(plan))
    library = _library_of(modules.unwrapped(runtime.model))
    model = runtime.model if library == "torch" else skeleton(runtime.model, tensors)
    texts, specs = _texts(library, model), [spec_of(plan) for plan in tensors]
    earlier, earlier_specs = runtime.traced_layout or (None, None)
    if earlier is not None and (earlier.texts, earlier_specs) == (texts, specs):
        return _Outcome(earlier, [])
    layout = Layout(library, {}, texts, _protected(library, model, list(tensors)))
    if library == "peft":
        layout.metadata = peft.saved_metadata(model)

    with tracer:
        files = _saved_tensors(library, model, tensors)
    if tracer.needed:
        kinds = set(map(modules.starred, tracer.needed))  # the same tensor of every layer
        names = [plan.name for plan in runtime.plan.tensors]
        return _Outcome(None, [name for name in names if modules.starred(name) in kinds])
    for file, saved in files.items():
        layout.weights[file] = {}
        for key, tensor in saved.items():
            if tensor.is_meta:
                layout.weights[file][key] = tracer.arrangement(tensor)
            else:
                layout.computed[f"{file}:{key}"] = tensor.detach().cpu().flatten().clone()
                layout.weights[file][key] = Arrangement(tuple(tensor.shape), f"{file}:{key}")
    # What peft saves also depends on which adapter is active, and no config file need show that.
    if not whole and not layout.computed and library != "peft":
        runtime.traced_layout = layout, specs
    return _Outcome(layout, [])


def _protect_computed(layout: Layout, runtime: Runtime, whole: dict[str, Tensor]) -> None:
    """What is computed from a protected tensor is protected too. Narrow the others, and see what stays fp32."""
    for names in layout.protected.values():
        if whole.keys() & set(names):
            narrow = {name: whole[name].bfloat16() for name in whole if name not in names}
            wide = {name: whole[name].float() for name in whole if name in names}
            computed = _trace_with_values(runtime, narrow | wide).computed
            names += [name for name in computed if computed[name].dtype == torch.float32]


def _library_of(model: nn.Module) -> Library:
    if peft.holds_adapters(model):
        return "peft"
    if diffusers.is_its_model(model):
        return "diffusers"
    return "transformers" if transformers_files.has_its_config(model) else "torch"


def _saved_tensors(
    library: Library, model: nn.Module, tensors: dict[TensorPlan, Tensor]
) -> dict[str, dict[str, Tensor]]:
    state = {name: tensor for plan, tensor in tensors.items() for name in plan.saved_names}
    if library == "peft":
        return peft.saved_tensors(model, state, {plan.name for plan in tensors if plan.trainable})
    if library == "transformers":
        return transformers_files.saved_tensors(model, state)
    return {diffusers.WEIGHTS_FILE if library == "diffusers" else "model.safetensors": state}


def _texts(library: Library, model: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if library == "peft":
            peft.save_configs(model, folder)
        if library == "diffusers":
            model.save_config(folder)
        if library == "transformers" or transformers_files.is_its_model(model):
            transformers_files.save_configs(model, folder)
        files = sorted(file for file in folder.rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_text(encoding="utf-8") for file in files}


def _protected(library: Library, model: nn.Module, plans: list[TensorPlan]) -> dict[str, list[str]]:
    names, protected = [plan.name for plan in plans], {}
    if library == "transformers":
        protected = transformers_files.protected_names(model, names)
    if library == "diffusers":
        protected = diffusers.protected_names(model, names)
    return {dtype_name(dtype): kept for dtype, kept in protected.items()}
