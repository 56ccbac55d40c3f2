"""`lora.merge=true`: one model that equals the base and its adapters."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from precisionwrap.tools import round_as_packed
from recipes.errors import RecipeError
from recipes.export.model import save_companions
from recipes.job import Job
from recipes.model.adapters import base_name
from recipes.model.loading import add_stop_tokens, describe_model
from recipes.output.folder import staged

# Of the outputs' norm. In fp32 the order of sums makes far less, and a wrong merge far more.
_TOLERANCE = 1e-3
_PROBE_TOKENS = 16


def require_mergeable(base: Any) -> None:
    """Refuse, before training, a base with adapters that cannot be added into its weights."""
    if getattr(base.config, "quantization_config", None):
        raise RecipeError(
            "lora.merge is true, but the model is quantised, and its weights cannot hold the adapters' updates. "
            "Use lora.merge=false, or the model's unquantised version."
        )
    way_out = "Leave it out of lora.targets, or use lora.merge=false."
    tried: set[type] = set()
    tied = _tied_layers(base)
    for name, layer in _adapted_layers(base):
        if layer in tied and layer not in _ends(base):
            raise RecipeError(
                f"lora.merge is true, but {name} shares its weight with another layer. {way_out}"
            )
        kind = type(layer.get_base_layer())
        is_plain = not _has_own_forward(kind) and not layer.lora_variant and not any(layer.lora_bias.values())
        if kind not in tried and not is_plain and not _merges_exactly(layer):
            raise RecipeError(
                f"lora.merge is true, but {name} ({kind.__name__}) or its adapter does more than apply its weight, "
                f"so adding them up would give another model. {way_out}"
            )
        tried.add(kind)


def export_merged(job: Job, trained: nn.Module) -> None:
    """Add the adapters to the base in fp32, and store that: in bf16, small updates would round away."""
    import peft
    from transformers import AutoModelForCausalLM, GenerationConfig

    # Last, and with no collective after it: the other ranks would time out waiting for a large model.
    if job.world.rank:
        return
    description, path = describe_model(job.config.model), job.folder.path / "merged"
    base = AutoModelForCausalLM.from_pretrained(
        base_name(job), config=description, dtype=torch.float32, **job.config.model.hub_options
    )
    model = peft.PeftModel.from_pretrained(base, job.folder.path / "model", torch_device="cpu")
    # Adapters learn to make up for a packed base's rounding, so they belong on the base as it was rounded.
    round_as_packed(model, like=trained)
    _untie_ends(base)

    ids = torch.tensor(job.data.train[0][0].ids[None, :_PROBE_TOKENS], dtype=torch.long)
    if not _is_unchanged(
        lambda: base(input_ids=ids).logits, by=lambda: model.merge_and_unload(safe_merge=True)
    ):
        raise RecipeError(
            f"The merged model's outputs differ from the adapters', so {path} was not written. "
            f"Use the adapters in {job.folder.path / 'model'} unmerged."
        )

    embedding, head = _ends(base)
    if head is not None and head.weight is not embedding.weight:  # Or loading would tie them again.
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False

    # save_pretrained refuses some harmless settings of generation, so those are written apart.
    generation_config, base.generation_config = base.generation_config, GenerationConfig()
    add_stop_tokens(generation_config, job.data.stop_ids)
    with staged(path) as folder:
        base.save_pretrained(folder)
        save_companions(job, generation_config, folder)
    job.log.say(f"The merged model is in {path}")


def _adapted_layers(base: nn.Module) -> Iterator[tuple[str, Any]]:
    from peft.tuners.lora import LoraLayer

    return ((name, module) for name, module in base.named_modules() if isinstance(module, LoraLayer))


def _ends(base: Any) -> tuple[Any, Any]:
    return base.get_input_embeddings(), base.get_output_embeddings()


def _tied_layers(base: nn.Module) -> set[Any]:
    """The adapted layers whose weight another module holds too. A merge would change both."""
    holders = Counter(id(param) for module in base.modules() for param in module.parameters(recurse=False))
    weights = {layer: getattr(layer.get_base_layer(), "weight", None) for _, layer in _adapted_layers(base)}
    return {layer for layer, weight in weights.items() if holders[id(weight)] > 1}


def _untie_ends(base: Any) -> None:
    """An adapter on the embedding or the head changes only that one, so each needs a weight of its own."""
    for layer in _tied_layers(base):
        own = layer.get_base_layer()
        own.weight = nn.Parameter(own.weight.detach().clone(), requires_grad=False)


def _has_own_forward(kind: Any) -> bool:
    return any(
        issubclass(kind, plain) and kind.forward is not plain.forward for plain in (nn.Linear, nn.Embedding)
    )


def _merges_exactly(layer: Any) -> bool:
    """Try it on a copy with random weights, since the layer's own may not be loaded yet."""
    layer, generator = copy.deepcopy(layer).eval(), torch.Generator().manual_seed(0)
    for module in layer.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            setattr(
                module, name, nn.Parameter(torch.randn(param.shape, generator=generator), requires_grad=False)
            )
    if isinstance(layer.get_base_layer(), nn.Embedding):
        inputs = torch.arange(min(_PROBE_TOKENS, layer.in_features))[None]
    else:
        inputs = torch.randn(1, _PROBE_TOKENS, layer.in_features, generator=generator)
    try:
        return _is_unchanged(lambda: layer(inputs), by=layer.merge)
    except Exception:  # It takes or gives something other than a linear layer does.
        return False


@torch.no_grad()
def _is_unchanged(output: Callable[[], Tensor], by: Callable[[], object]) -> bool:
    before = output()
    by()
    finite = before.isfinite()  # Some models rule tokens out with a logit of minus infinity.
    return bool((output() - before)[finite].norm() <= _TOLERANCE * before[finite].norm())
