"""What an export holds, as plain data that a checkpoint can carry.

The model's own library decides: its saving code runs on stand-ins, and the layout records what it made of them.
"""

import dataclasses
import tempfile
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from precisionwrap.checkpoint.skeleton import skeleton
from precisionwrap.checkpoint.sources import LiveSource, Spec, spec_of
from precisionwrap.errors import CheckpointError
from precisionwrap.internals import modules
from precisionwrap.model_libraries import diffusers, peft, transformers_files
from precisionwrap.plan.plan import TensorPlan
from precisionwrap.policy.fields import dtype_name
from precisionwrap.runtime.runtime import Runtime
from precisionwrap.shards.arrangement import Arrangement
from precisionwrap.shards.tracing import NeedsValues, Tracer

Library = Literal["transformers", "peft", "diffusers", "torch"]


@dataclass
class Layout:
    library: Library  # the one whose files these are; "peft" for any adapter's, diffusers' too
    weights: dict[str, dict[str, Arrangement]]  # by file and key
    texts: dict[str, str]  # by file
    protected: dict[str, list[str]]  # by an export's dtype, the tensors that stay in fp32 all the same
    # Sources that the library works out from the model's tensors, such as the prompt of a prompt encoder.
    computed: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)  # by file of weights, for its header

    def model_sources(self) -> list[str]:
        """The names of the model's tensors that the export reads."""
        arrangements = [arrangement for file in self.weights.values() for arrangement in file.values()]
        names = dict.fromkeys(name for arrangement in arrangements for name in arrangement.sources())
        return [name for name in names if name not in self.computed]

    def as_plain(self) -> dict[str, Any]:
        """All but `computed`, for JSON."""
        weights = {
            file: {key: dataclasses.asdict(arrangement) for key, arrangement in tensors.items()}
            for file, tensors in self.weights.items()
        }
        return {
            "library": self.library,
            "weights": weights,
            "texts": self.texts,
            "protected": self.protected,
            "metadata": self.metadata,
        }


# For each model, the latest layout that holds for any values of its tensors, and the tensors' shapes at the time.
_traced: weakref.WeakKeyDictionary[Runtime, tuple[Layout, list[Spec]]] = weakref.WeakKeyDictionary()


def saved_layout(manifest: dict[str, Any], computed: dict[str, Tensor]) -> Layout:
    """The layout that a checkpoint carries."""
    plain = manifest["export"]
    if "error" in plain:
        raise CheckpointError(plain["error"])
    if manifest["format"] == 1:
        return _format_1_layout(plain, manifest["tensors"])
    weights = {
        file: {key: Arrangement.from_plain(arrangement) for key, arrangement in tensors.items()}
        for file, tensors in plain["weights"].items()
    }
    return Layout(
        plain["library"], weights, plain["texts"], plain["protected"], computed, plain.get("metadata", {})
    )


def _format_1_layout(plain: dict[str, Any], index: dict[str, Any]) -> Layout:
    """It has one file, and for each tensor the keys that hold it as it is."""
    tensors = {
        key: Arrangement(tuple(index[name]["shape"]), name)
        for name, keys in plain["keys"].items()
        for key in keys
    }
    library: Library = "torch"
    if peft.CONFIG_FILE in plain["texts"]:
        library = "peft"
    elif "config.json" in plain["texts"]:
        library = "transformers"
    return Layout(library, {plain["file"]: tensors}, plain["texts"], protected={})


@torch.no_grad()
def export_layout(runtime: Runtime) -> Layout:
    """The layout of a live model. Collective: rank 0 works it out for all."""
    world, source = runtime.ranks.all, LiveSource(runtime)
    whole: dict[str, Tensor] = {}
    while True:
        with world.together():
            outcome = _attempt(runtime, whole) if world.rank == 0 else []
        outcome = world.from_rank_0(outcome)
        if isinstance(outcome, Layout):
            return outcome
        # Stand-ins would not do for these tensors. Gather them, and try again.
        for name, spec in source.specs(outcome).items():
            values = source.read(name, 0, spec.shape.numel()).exact
            if world.rank == 0:
                whole[name] = values.view(spec.shape).to("cpu", copy=True)


def _attempt(runtime: Runtime, whole: dict[str, Tensor]) -> Layout | list[str]:
    """The layout, or else the names of the tensors whose values are needed besides those in `whole`."""
    try:
        layout = _trace(runtime, whole)
        _protect_computed(layout, runtime, whole)
        return layout
    except NeedsValues as need:
        kinds = set(map(_kind, need.sources))
        return [plan.name for plan in runtime.plan.tensors if _kind(plan.name) in kinds]
    except Exception as error:
        raise CheckpointError(
            f"The model cannot be exported, since its library fails to save it: {type(error).__name__}: {error}"
        ) from error


def _kind(name: str) -> str:
    """What is gathered at once: a whole prompt encoder, since peft runs it, or the same tensor of every layer."""
    return peft.PROMPT_ENCODER if name.startswith(peft.PROMPT_ENCODER) else modules.starred(name)


def _trace(runtime: Runtime, whole: dict[str, Tensor]) -> Layout:
    """Run the library's saving code on the tensors in `whole`, and on stand-ins for the others."""
    tracer, tensors = Tracer(), {}
    for plan in runtime.plan.tensors:
        if plan.name in whole:
            tensors[plan] = whole[plan.name]
        elif plan.saved_names:
            tensors[plan] = tracer.stand_in(plan.name, *spec_of(plan))
    library = _library_of(modules.unwrapped(runtime.model))
    model = runtime.model if library == "torch" else skeleton(runtime.model, tensors)
    texts, specs = _texts(library, model), [spec_of(plan) for plan in tensors]
    earlier, earlier_specs = _traced.get(runtime, (None, None))
    if earlier is not None and (earlier.texts, earlier_specs) == (texts, specs):
        return earlier
    layout = Layout(library, {}, texts, _protected(library, model, list(tensors)))
    if library == "peft":
        layout.metadata = peft.saved_metadata(model)

    with tracer:
        files = _saved_tensors(library, model, tensors)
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
        _traced[runtime] = layout, specs
    return layout


def _protect_computed(layout: Layout, runtime: Runtime, whole: dict[str, Tensor]) -> None:
    """What is computed from a protected tensor is protected too. Narrow the others, and see what stays fp32."""
    for names in layout.protected.values():
        if whole.keys() & set(names):
            narrow = {name: whole[name].bfloat16() for name in whole if name not in names}
            wide = {name: whole[name].float() for name in whole if name in names}
            computed = _trace(runtime, narrow | wide).computed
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
