"""torch's functions that add up many terms, taken in fp32 when a policy's forward calls them on 16-bit tensors.

Autocast does that for losses, and never narrows an embedding. It cannot simply be turned on around the model,
since it would also round the products that a model asks for in fp32. A torch function mode would see these
calls too, but would slow every other one.
"""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionwrap.internals import patching, torch_private
from precisionwrap.policy import Policy, is_pure_16_bit

_LOSSES = (
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cosine_embedding_loss", "cross_entropy",
    "ctc_loss", "gaussian_nll_loss", "hinge_embedding_loss", "huber_loss", "kl_div", "l1_loss",
    "margin_ranking_loss", "mse_loss", "multi_margin_loss", "multilabel_margin_loss",
    "multilabel_soft_margin_loss", "nll_loss", "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss",
    "triplet_margin_loss",
)  # fmt: skip
_NARROW = (torch.bfloat16, torch.float16)

Original = Callable[..., Any]

# These are global, and not local to a thread, since autograd recomputes on threads of its own.
_running: list["Scope"] = []  # innermost last
_in_backward: WeakSet["Scope"] = WeakSet()


class Scope:
    """A context for one model's forward, inside which the functions are widened."""

    def __init__(self, policy: Policy) -> None:
        self._applies = policy.compute_dtype != torch.float32 and not is_pure_16_bit(policy)
        self.has_widened = False
        if self._applies:
            _install()

    def __enter__(self) -> None:
        if self._applies:
            _running.append(self)
            if not torch_private.in_backward():
                _in_backward.discard(self)  # left by a backward that raised

    def __exit__(self, *error: object) -> None:
        if self._applies:
            _running.pop()

    def cover_backward(self) -> None:
        """Activation checkpointing must recompute what forward computed, so the scope lasts for this backward."""
        if self.has_widened and self not in _in_backward:
            _in_backward.add(self)
            torch_private.after_backward(functools.partial(_in_backward.discard, self))


def _is_in_scope() -> bool:
    return bool(_running) or (torch_private.in_backward() and len(_in_backward) > 0)


@functools.cache
def _install() -> None:
    for name in _LOSSES:
        patching.intercept(getattr(F, name), _loss)
    patching.intercept(F.embedding, _embedding)
    patching.intercept(F.embedding_bag, _embedding_bag)
    # These are written in C++, so only their names can be taken over. `F.log_softmax` calls the method.
    for owner in (Tensor, torch, torch.special):
        log_softmax = _widening(owner.log_softmax)
        torch_private.script_as(log_softmax, "aten::log_softmax")
        owner.log_softmax = log_softmax  # type: ignore[method-assign, union-attr]


def _widening(original: Original) -> Original:
    @functools.wraps(original)
    def widened(*args: Any, **kwargs: Any) -> Any:
        return _loss(original, *args, **kwargs)

    return widened


def _loss(original: Original, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_narrow, (*args, *kwargs.values()))) or not _is_in_scope():
        return original(*args, **kwargs)
    if _running:
        _running[-1].has_widened = True
    return original(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _is_narrow(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in _NARROW


def _widen(value: Any) -> Any:
    return value.float() if _is_narrow(value) else value


def _embedding(
    original: Original,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The same values as ever. Only backward differs, which adds up a token's gradients in fp32."""
    options = (norm_type, scale_grad_by_freq, sparse)
    if not _is_narrow(weight) or not _is_in_scope() or input.is_nested:
        return original(input, weight, padding_idx, max_norm, *options)
    places, table, padding_idx = _prepare_lookup(input, weight, padding_idx, max_norm, norm_type)
    return original(places, table, padding_idx, None, *options).to(weight.dtype)


def _embedding_bag(
    original: Original,
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    options = (norm_type, scale_grad_by_freq, mode, sparse)
    dtype = weight.dtype
    if _is_narrow(weight) and _is_in_scope() and not input.is_nested:
        input, weight, padding_idx = _prepare_lookup(input, weight, padding_idx, max_norm, norm_type)
        max_norm = None
        if per_sample_weights is not None:
            per_sample_weights = per_sample_weights.to(weight.dtype)
    bags = original(
        input, weight, offsets, max_norm, *options, per_sample_weights, include_last_offset, padding_idx
    )
    return bags.to(dtype) if weight.dtype != dtype else bags


def _prepare_lookup(
    ids: Tensor, weight: Tensor, padding: int | None, max_norm: float | None, norm_type: float
) -> tuple[Tensor, Tensor, int | None]:
    if _running:
        _running[-1].has_widened = True
    if max_norm is not None:
        # torch would do this to the table that it is given, which may be a temporary one.
        torch.embedding_renorm_(weight.data, ids.contiguous(), max_norm, norm_type)
    if weight.requires_grad and torch.is_grad_enabled():
        return _wide_table(ids, weight, padding)
    return ids, weight, padding


def _wide_table(ids: Tensor, weight: Tensor, padding: int | None) -> tuple[Tensor, Tensor, int | None]:
    """An fp32 table with a row for each distinct id, the place of each of `ids` in it, and that of the padding.

    It is no larger than the lookup's own result. `torch.unique` would wait for the device, so a sort does its work.
    """
    count = ids.numel()
    if len(weight) <= count:
        return ids, weight.float(), padding
    in_order, order = ids.reshape(-1).sort()
    is_new = torch.ones_like(in_order, dtype=torch.bool)
    is_new[1:] = in_order[1:] != in_order[:-1]
    ranks = is_new.cumsum(0) - 1
    places = torch.empty_like(ranks).scatter_(0, order, ranks).view(ids.shape).to(ids.dtype)
    # The rows that are left over repeat row 0. Nothing looks them up, so their gradient is zero.
    distinct = in_order.new_zeros(count + 1).scatter_(0, ranks, in_order)
    if padding is not None:
        padding %= len(weight)
        distinct[count] = padding
        places, padding = places.masked_fill(ids == padding, count), count
    return places, torch.embedding(weight, distinct).float(), padding
