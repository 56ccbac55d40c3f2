"""The metric `tflops`: the model's floating-point operations, counted from its shapes.

It counts the matrix products of forward and backward, as in appendix B of the PaLM paper. Recomputation is left
out, so the figure divided by a device's peak is the model FLOPs utilisation.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from precisionwrap.tools import plan_of
from recipes.data.batches import Row, count_targets, count_tokens


class FlopCounter:
    """Make it from a wrapped transformers model, and call it with a step's rows."""

    def __init__(self, model: Any) -> None:
        config, decoder, head = (
            model.config.get_text_config(),
            model.get_decoder(),
            model.get_output_embeddings(),
        )
        in_head = set() if head is None else set(head.parameters())
        # A lookup multiplies nothing, and a vision tower, which lies outside the decoder, does not run.
        tables = [module for module in decoder.modules() if isinstance(module, nn.Embedding)]
        in_blocks = set(decoder.parameters()) - {param for table in tables for param in table.parameters()}

        routed = _share_of_experts(config)
        self._per_token = self._per_target = 0.0
        for weight in plan_of(model).params:
            if len(weight.shape) < 2:
                continue
            # A multiply-add in forward, one for the input's gradient, and one for the weight's if it has one.
            flops: float = (6 if weight.trainable else 4) * weight.numel
            if weight.get() in in_head:
                self._per_target += flops  # The chunked loss makes logits for targets alone.
            elif weight.get() in in_blocks:
                self._per_token += flops * (routed if ".experts." in weight.name else 1)
        self._per_pair_of_tokens = 12 * _attention_width(config)

    def __call__(self, rows: Sequence[Row]) -> float:
        pairs = sum(len(tokens.ids) ** 2 for row in rows for tokens in row)
        return (
            self._per_token * sum(map(count_tokens, rows))
            + self._per_target * count_targets(rows)
            + self._per_pair_of_tokens * pairs
        )


def _layer_configs(config: Any) -> list[Any]:
    """One for each layer. Where layers differ, as Gemma 4's do, the model's own config refuses to name a size."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 1)


def _size(config: Any, *names: str) -> int:
    """The first of these that the config has, or 0. Architectures name the same size differently."""
    sizes = (getattr(config, name, None) for name in names)
    return next((size for size in sizes if isinstance(size, int) and size > 0), 0)


def _share_of_experts(config: Any) -> float:
    """That each token is routed to."""
    for layer in _layer_configs(config):
        experts = _size(layer, "num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
        chosen = _size(layer, "num_experts_per_tok", "top_k_experts", "moe_topk")
        if experts and chosen:
            return chosen / experts
    return 1


def _attention_width(config: Any) -> int:
    """Heads times their size, summed over the layers that have attention. A recurrent model has none."""
    layers = _layer_configs(config)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    width = 0
    for layer, kind in zip(layers, kinds, strict=False):
        has_attention = kind != "linear_attention" and ("attention" in kind or "hybrid" in kind)
        if has_attention and (heads := _size(layer, "num_attention_heads")):
            width += heads * (_size(layer, "head_dim") or _size(layer, "hidden_size") // heads)
    return width
