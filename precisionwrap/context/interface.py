"""Where transformers calls us: when it makes a mask, and when it looks up an attention function.

A model's `attn_implementation` keeps its name, so the model's own code takes the paths that it always took. What
marks a call as ours is the mask that it brings, and every other call is passed on.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.utils.weak import WeakIdKeyDictionary

from precisionwrap.context.attention import SplitMask
from precisionwrap.context.masks import CompactMask, Request, visible_ranges
from precisionwrap.context.pieces import Attention
from precisionwrap.internals import torch_private

BUILDS_DENSE_MASKS = ("sdpa", "eager")  # flash and flex attention need none as it is

# The tensors beside the mask that an attention function may get, and that we know what to do with.
KNOWN_TENSORS = frozenset(
    {
        "s_aux",
        "position_ids",
        "cache_position",
        "cu_seq_lens_q",
        "cu_seq_lens_k",
        "max_length_q",
        "max_length_k",
    }
    | {"seq_idx", "num_items_in_batch", "labels", "shift_labels"}
)


class Splitter(Protocol):
    config: Any

    def make_mask(self, implementation: str, own: Callable[..., Any], request: Request) -> SplitMask: ...


_watched_configs = WeakIdKeyDictionary()
splitting: list[Splitter] = []  # those whose forward is under way


def watch(model: nn.Module) -> None:
    """From now on, this model's packed rows get no dense mask.

    It is known by its config, and not by a call under way, so that a checkpoint's recomputation goes the same way.
    """
    if "transformers.masking_utils" not in sys.modules:
        return
    from transformers import PreTrainedConfig

    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            _watched_configs[config] = None
    install()


def install() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for implementation, own in AttentionMaskInterface().items():
        if getattr(own, "func", None) is not _make_mask:
            AttentionMaskInterface.register(
                implementation, functools.partial(_make_mask, implementation, own)
            )
    look_up = AttentionInterface.get_interface
    if look_up.__module__ != __name__:

        def get_interface(self: Any, *args: Any, **kwargs: Any) -> Attention:
            return functools.partial(_attend, look_up(self, *args, **kwargs))

        AttentionInterface.get_interface = get_interface


def _make_mask(implementation: str, own: Callable[..., Any], /, *args: Any, **request: Any) -> Any:
    for splitter in splitting:
        if splitter.config is request.get("config"):
            return splitter.make_mask(implementation, own, request)
    if is_compiling() or args or request.get("config") not in _watched_configs:
        return own(*args, **request)
    would_be_dense = implementation in BUILDS_DENSE_MASKS and _is_packed(request)
    if would_be_dense and not _wants_weights() and (ranges := visible_ranges(request)):
        return CompactMask.of(*ranges, torch.bool if implementation == "sdpa" else request["dtype"])
    return own(**request)


def _is_packed(request: Request) -> bool:
    """Without padding or a cache, transformers insists on a causal mask only if the positions restart."""
    is_square = (
        request["q_length"] == request["kv_length"] > 1 and request["q_offset"] == request["kv_offset"] == 0
    )
    is_causal = "allow_is_bidirectional_skip" not in request
    return (
        is_causal
        and request.get("allow_is_causal_skip") is False
        and request["attention_mask"] is None
        and is_square
    )


def _wants_weights() -> bool:
    """Whether the forward under way was asked for `output_attentions`, which are as large as a dense mask."""
    from transformers.utils.output_capturing import _active_collector

    return "attentions" in (_active_collector.get() or ())


def _attend(
    own: Attention,
    /,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    if isinstance(attention_mask, SplitMask):
        return _attend_split(attention_mask, own, module, query, key, value, *args, **kwargs), None
    if isinstance(attention_mask, CompactMask):
        if is_compiling():  # the pieces differ from batch to batch, and a graph cannot
            attention_mask = attention_mask.build()
        elif (
            (pieces := attention_mask.pieces)
            and pieces.can_serve
            and not args
            and _is_plain(query, key, kwargs)
        ):
            return pieces.attend(own, module, query, key, value, **kwargs), None
    return own(module, query, key, value, attention_mask, *args, **kwargs)


@torch_private.never_compiled
def _attend_split(mask: SplitMask, /, *args: Any, **kwargs: Any) -> Tensor:
    return mask.attend(*args, **kwargs)


def _is_plain(query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether a piece of the call is all that a piece of its result depends on."""
    return (
        query.shape[2] == key.shape[2] and not unknown_tensors(kwargs) and not kwargs.get("output_attentions")
    )


def unknown_tensors(kwargs: dict[str, Any]) -> list[str]:
    """The arguments, such as a position bias, that may hold a value for each head or token."""
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor) and value.ndim]
    return [name for name in names if name not in KNOWN_TENSORS]
