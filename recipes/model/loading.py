"""The Hugging Face model, ready for `wrap_model`: empty, for each rank to read its part, or else whole."""

import contextlib
import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from precisionwrap import PolicyError
from precisionwrap.internals import torch_private
from precisionwrap.tools import find_stored, some, warn
from recipes.config import Config, ModelConfig
from recipes.errors import RecipeError, explained
from recipes.job import Job
from recipes.model.activations import checkpoint_blocks
from recipes.model.compiled import compile_blocks
from recipes.model.hub import asking_for_trust, fetching, processor_files, require_reachable, weight_folder


def load_model(job: Job, *, whole: bool = False) -> tuple[Any, Path | None]:
    """The model, and the `weights` to give `wrap_model` if its parameters are on the meta device.

    Weights keep the checkpoint's own dtype: dither must see that they arrived in 16 bits. With `whole`,
    every rank loads them now, for a caller that needs their values before wrapping.
    """
    config, name = job.config, job.config.model.name
    torch.manual_seed(config.seed)
    with job.world.together():
        description = describe_model(config.model)
        if name is None:
            model, weights = build(config.model, description), None
        else:
            model, weights = _load(job, description, whole)
        _check_fit(job, model)
        add_stop_tokens(model.generation_config, job.data.stop_ids)
    return model, weights


def prepare_blocks(job: Job, model: Any) -> None:
    """Compile and checkpoint the blocks. This comes after adapters, which may copy blocks."""
    config = job.config
    with job.world.together():
        _check_offload(config.activations, job.world.device)
        if blocks := _blocks_to_compile(config, model):
            compile_blocks(blocks, config.activations)
        else:
            checkpoint_blocks(model, config.activations)


def add_stop_tokens(generation_config: Any, stop_ids: tuple[int, ...]) -> None:
    """Have `generate` stop on the tokens that the data ends replies with. A base model may not list them."""
    known = generation_config.eos_token_id
    known = [] if known is None else [known] if isinstance(known, int) else list(known)
    if new := [token for token in stop_ids if token not in known]:
        generation_config.eos_token_id = known + new


def describe_model(config: ModelConfig, *, offline: bool = False) -> Any:
    """transformers' config. With `offline`, a `model.config` that names its `model_type` is enough."""
    from transformers import AutoConfig

    changes = dict(config.config)
    if config.name is None or (offline and "model_type" in changes):
        with explained("model.config is refused", "Check its values.", Exception):
            return AutoConfig.for_model(**changes)
    changes.pop("model_type", None)
    with fetching(config):
        require_reachable(config.name, config.revision)
        description, unknown = AutoConfig.from_pretrained(
            config.name, return_unused_kwargs=True, **config.hub_options, **changes
        )
    if unknown := [key for key in unknown if key in changes]:
        raise RecipeError(f"model.config has {some(unknown)}, which {config.name}'s config lacks. Remove it.")
    return description


def build(config: ModelConfig, description: Any) -> Any:
    """With random weights."""
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": config.attention, "trust_remote_code": config.trust_remote_code}
    if config.trust_remote_code and _fetches_code(description):
        options["code_revision"] = config.revision
    way_out = "Check model.name, model.config and model.attention."
    with explained("The model cannot be built", way_out, ValueError, ImportError), asking_for_trust(config):
        return AutoModelForCausalLM.from_config(description, **options)


def _fetches_code(description: Any) -> bool:
    """Whether `from_config` will fetch the model's class. Only then does it take a revision for that."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    known = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(description), None)
    is_fetched_already = known is not None and not known.__module__.startswith("transformers.")
    return "AutoModelForCausalLM" in getattr(description, "auto_map", ()) and not is_fetched_already


def build_empty(config: ModelConfig, description: Any) -> Any:
    """Parameters on the meta device, and buffers real, since no checkpoint holds rotary frequencies."""

    def to_meta(module: nn.Module, name: str, param: nn.Parameter) -> nn.Parameter | None:
        # One that is there already is being tied, and must stay the same object.
        return None if param.is_meta else nn.Parameter(param.to("meta"), param.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return build(config, description)


def _load(job: Job, description: Any, whole: bool) -> tuple[Any, Path | None]:
    from transformers import GenerationConfig

    config = job.config.model
    model = build_empty(config, description)
    with fetching(config):
        folder = weight_folder(config)
        if description.sub_configs:  # The export copies them, and should not depend on the network then.
            processor_files(config, download=True)
    stored = {}
    if folder is not None and not getattr(description, "quantization_config", None):
        with contextlib.suppress(PolicyError):  # if the files are at fault, from_pretrained will say so
            stored = find_stored(folder, model)
    first_names = dict(model.named_parameters()) | dict(model.named_buffers())
    if not whole and all(key in stored for key in model.state_dict() if key in first_names):
        with contextlib.suppress(OSError):  # many models have none
            model.generation_config = GenerationConfig.from_pretrained(config.name, revision=config.revision)
        return model, folder
    if job.config.backend.name in ("fsdp1", "fsdp2"):
        reason = "The adapters start from" if whole else "Only transformers can read"
        job.log.say(f"{reason} {config.name}'s weights, so each rank loads them whole.")
    # "auto" believes config.json, which does not always agree with the files.
    dtype = max(stored.values(), key=lambda entry: math.prod(entry.shape)).dtype if stored else "auto"
    return _load_whole(config, description, dtype), None


def _load_whole(config: ModelConfig, description: Any, dtype: torch.dtype | str) -> Any:
    from transformers import AutoModelForCausalLM

    with fetching(config):
        model, report = AutoModelForCausalLM.from_pretrained(
            config.name,
            **config.hub_options,
            config=description,
            dtype=dtype,
            attn_implementation=config.attention,
            use_kernels=False,  # as for an empty model, so that every backend runs the same code
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, in fewer words
        )
    if lacking := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise RecipeError(
            f"{config.name} has no weights that fit {some(lacking, 3)}, which would start random. "
            "Name a causal language model, and leave out any model= or model.config that changes its shape."
        )
    return model


def _check_fit(job: Job, model: Any) -> None:
    """Past a table's end, a GPU fails with an assertion that names nothing."""
    highest = job.data.highest_id
    if highest >= (size := len(model.get_input_embeddings().weight)):
        raise RecipeError(
            f"The tokenizer gives token {highest:,}, but the model has {size:,} embeddings. "
            "Resize them, or use the model's own tokenizer."
        )


def position_limit(description: Any) -> int:
    """The most tokens in one sequence, by transformers' config."""
    limit = getattr(description.get_text_config(), "max_position_embeddings", None)
    return limit if limit and limit > 0 else 2**31


def _check_offload(activations: str, device: torch.device) -> None:
    if activations == "offload" and device.type == "cpu":
        raise RecipeError(
            "activations is 'offload', but on a CPU they are on the host already. Use recompute."
        )


def _blocks_to_compile(config: Config, model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    if not config.compiles or torch_private.compile_is_disabled():
        return []
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not blocks and config.compile is True:
        raise RecipeError(f"compile is true, but {type(model).__name__} marks no blocks. Leave it out.")
    if not blocks:
        warn(f"{type(model).__name__} marks no blocks to compile, so float8 runs eagerly, which is slow.")
    return blocks
